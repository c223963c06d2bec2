# yaml-language-server: $schema=schema.json
# CIFAR-10 with RandAugment on each image, and MixUp on each batch. Training labels are soft.
extends: cifar10.yaml

vars:
  magnitude: 9

datasets:
  train:
    - load: {name: cifar10, split: train}
    - shuffle: {seed: 0}
    - random_map:
        seed: 1
        fn:
          cifar_train:
            policy:
              rand_augment: {num_ops: 2, magnitude: "${vars.magnitude}"}
    - batch: {batch_size: "${vars.batch_size}", drop_remainder: true}
    - random_map:
        seed: 2
        fn:
          mixup: {num_classes: 10, alpha: 0.2}
    - prefetch_to_device: {sharding: data}

  test:
    map: cifar_eval
