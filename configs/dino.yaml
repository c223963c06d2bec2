# yaml-language-server: $schema=schema.json
# DINO's training data (Caron et al., 2021): two large and eight small crops from one decode.
vars:
  batch_size: 512
  global_size: [224, 224]
  local_size: [96, 96]
  manual_dir: null

mesh: {data: -1}

datasets:
  train:
    - load: {name: imagenet2012, split: train, decode: false, manual_dir: "${vars.manual_dir}"}
    - shuffle: {seed: 0}
    - decode_random_crops:
        size:
          - &global {size: "${vars.global_size}", scale: [0.4, 1.0]}
          - *global
          - &local {size: "${vars.local_size}", scale: [0.05, 0.4]}
          - *local
          - *local
          - *local
          - *local
          - *local
          - *local
          - *local
        method: bicubic
        seed: 1
    - random_map: {seed: 2, fn: steps.py:dino_colours}
    - batch: {batch_size: "${vars.batch_size}", drop_remainder: true}
    - prefetch_to_device: {sharding: data}
