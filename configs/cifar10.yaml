# yaml-language-server: $schema=schema.json
# CIFAR-10 with the classic distortions: a 24 x 24 crop, a flip, brightness and contrast.
vars:
  batch_size: 128

mesh: {data: -1}

datasets:
  train:
    - load: {name: cifar10, split: train}
    - shuffle: {seed: 0}
    - random_map:
        seed: 1
        fn:
          - random_crop: {size: [24, 24]}
          - random_flip_left_right
          - to_float
          - random_brightness: {max_delta: 0.25}
          - random_contrast: {lower: 0.2, upper: 1.8}
          - per_image_standardization
    - batch: {batch_size: "${vars.batch_size}", drop_remainder: true}
    - prefetch_to_device: {sharding: data}

  test:
    - load: {name: cifar10, split: test}
    - map:
        - resize_with_crop_or_pad: {target_height: 24, target_width: 24}
        - per_image_standardization
    - batch: {batch_size: "${vars.batch_size}", pad_remainder: true}
    - prefetch_to_device: {sharding: data}
