extends: base_v1.yaml
vars:
  size: 8
datasets:
  train:
    shuffle.seed: 2
  test:
    - from: _numbers
    - split: {fractions: [0.8, 0.2], seed: 0, part: 1}
    - batch: {batch_size: 3}
