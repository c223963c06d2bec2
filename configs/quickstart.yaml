# yaml-language-server: $schema=schema.json
# The sample that ships with jaxdata: shuffled, augmented on the device, and sharded.
vars:
  dataset: fashion_mnist_sample
  batch_size: 128

mesh: {data: -1}

datasets:
  train:
    - load: {name: "${vars.dataset}", split: train}
    - shuffle: {seed: 0}
    - random_map:
        seed: 1
        fn:
          - random_crop: {size: [28, 28], padding: 2}
          - random_flip_left_right
          - random_brightness: {max_delta: 0.1}
          - to_float
    - batch: {batch_size: "${vars.batch_size}", drop_remainder: true}
    - prefetch_to_device: {sharding: data}

  test:
    - load: {name: "${vars.dataset}", split: test}
    - map: to_float
    - batch: {batch_size: "${vars.batch_size}", pad_remainder: true}
    - prefetch_to_device: {sharding: data}
