# Settings for Zensical. Build with `python docs/build_site.py`.
site_name: jaxdata
site_description: A fast, reproducible data loader for JAX
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false # So that the site also opens from a disk.

nav:
  - Home: index.md
  - Guide: guide.md
  - Porting: porting.md
  - Sources:
      - Datasets by name: tfds.md
      - Images: images.md
      - Photographs at full speed: photographs.md
      - Detection and segmentation: detection.md
      - Speech, video and volumes: speech-and-video.md
      - Records and tables: files.md
      - Streams and text: streams.md
      - Indexes of record files: indexes.md
      - Caching: cache.md
      - Saving and loading: saving.md
  - Language models: language-models.md
  - Augmentation: augment.md
  - Published recipes: recipes.md
  - Sharding and resume: sharding-and-resume.md
  - Training from a bucket: buckets.md
  - Threads, memory and compiling: hardware.md
  - Configs and the command line: configs.md
  - The service: service.md
  - Speed:
      - Loading: performance.md
      - Augmentation: augment_speed.md
  - API reference:
      - jaxdata: reference/jaxdata.md
      - Dataset: reference/dataset.md
      - Iterator: reference/iterator.md
      - Source: reference/source.md
      - augment: reference/augment.md
      - audio: reference/audio.md
      - io: reference/io.md
      - testing: reference/testing.md
  - Contributing: contributing.md

theme:
  font: false # Pages fetch nothing from other hosts.
  features: [content.code.copy, navigation.expand, navigation.footer]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/site_docstrings.py]
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
            filters: public
            members_order: alphabetical
            heading_level: 1
            separate_signature: true
            line_length: 88
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
