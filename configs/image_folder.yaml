# yaml-language-server: $schema=schema.json
# Your own pictures, in one folder for each class: jaxdata run image_folder.yaml root=~/pets
vars:
  root: data/images
  batch_size: 32
  size: [128, 128]

mesh: {data: -1}

datasets:
  _files:
    - read_image_folder: {path: "${vars.root}", decode: false}

  train:
    - from: _files
    - split: {fractions: [0.8, 0.2], seed: 0, part: 0}
    - shuffle: {seed: 0}
    - random_map:
        seed: 1
        host: true
        fn:
          decode_random_resized_crop: {size: "${vars.size}", scale: [0.35, 1.0]}
    - random_map:
        seed: 2
        fn:
          - random_flip_left_right
          - random_color_jitter: {brightness: 0.3, contrast: 0.3, saturation: 0.3, hue: 0.02}
          - to_float
    - batch: {batch_size: "${vars.batch_size}", drop_remainder: true}
    - prefetch_to_device: {sharding: data}

  validation:
    - from: _files
    - split: {fractions: [0.8, 0.2], seed: 0, part: 1}
    - map:
        host: true
        fn:
          decode_image: {size: "${vars.size}", fit: crop}
    - map: to_float
    - batch: {batch_size: "${vars.batch_size}", pad_remainder: true}
    - prefetch_to_device: {sharding: data}
