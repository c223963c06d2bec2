# Settings for Zensical. Build with `python docs/build_site.py`.
site_name: jaxdata
site_description: A fast, reproducible data loader for JAX
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false # So that the site also opens from a disk.

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How to:
      - Photographs: photographs.md
      - Detection: detection.md
      - Tables and records: tables.md
      - Language models: language-models.md
      - Speech and video: speech-and-video.md
      - Buckets and many hosts: buckets.md
      - Configs: configs.md
      - Is loading the bottleneck?: bottleneck.md
      - A source of your own: own-source.md
  - How it works: how-it-works.md
  - Porting: porting.md
  - Performance: performance.md
  - Reference:
      - reference/index.md
      - reference/sources.md
      - reference/files.md
      - reference/tables.md
      - reference/media.md
      - reference/transformations.md
      - reference/augment.md
      - reference/iteration.md
      - reference/caching.md
      - reference/workers.md
      - reference/configs.md
      - reference/formats.md
  - Changelog: changelog.md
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
            members: false # Each has a line of its own on a page.
            heading_level: 3
            separate_signature: true
            line_length: 88
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
