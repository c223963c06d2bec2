# yaml-language-server: $schema=schema.json
# DeiT's training data (Touvron et al., 2021). The evaluation is that of imagenet.yaml, bicubic.
# Each photograph comes three times, so a pass is three of the paper's epochs.
vars:
  batch_size: 1024
  size: [224, 224]
  manual_dir: null

mesh: {data: -1}

datasets:
  train:
    - load: {name: imagenet2012, split: train, decode: false, manual_dir: "${vars.manual_dir}"}
    - shuffle: {seed: 0}
    - repeat_each: 3
    - decode_random_crops: {size: "${vars.size}", method: bicubic, seed: 1}
    - random_map:
        seed: 2
        fn:
          - random_flip_left_right
          - timm_rand_augment: {fill: [0.485, 0.456, 0.406]}
          - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
          - random_erasing: {p: 0.25, fill: noise}
    - batch: {batch_size: "${vars.batch_size}", drop_remainder: true}
    - random_map:
        seed: 3
        fn:
          - one_of:
              - mixup: {num_classes: 1000, alpha: 0.8}
              - cutmix: {num_classes: 1000}
          - smooth_labels: {num_classes: 1000}
    - prefetch_to_device: {sharding: data}
