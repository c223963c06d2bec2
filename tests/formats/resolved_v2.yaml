version: 2
mesh: {data: -1}
datasets:
  _numbers:
  - range: {bounds: 20}
  train:
  - from: {dataset: _numbers}
  - split:
      fractions: [0.8, 0.2]
      seed: 0
      part: 0
  - shuffle: {seed: 2}
  - map: {fn: 'jax.numpy:negative'}
  - batch: {batch_size: 8}
  - prefetch_to_device: {sharding: data}
  test:
  - from: {dataset: _numbers}
  - split:
      fractions: [0.8, 0.2]
      seed: 0
      part: 1
  - batch: {batch_size: 3}
