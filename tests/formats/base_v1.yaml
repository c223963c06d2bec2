vars:
  size: 2
  count: 20
mesh: {data: -1}
datasets:
  _numbers:
    - range: ${vars.count}
  train:
    - from: _numbers
    - split: {fractions: [0.8, 0.2], seed: 0, part: 0}
    - shuffle: {seed: 1}
    - map: jax.numpy:negative
    - batch: ${vars.size}
    - prefetch_to_device: {sharding: data}
