version: 1
datasets:
  _all:
  - range: {bounds: 8}
  - shuffle: {seed: 2739578261719599169}
  train:
  - from: {dataset: _all}
  - skip: {count: 2}
  joined:
  - range: {bounds: 1}
  - concatenate:
      dataset:
      - range: {bounds: 6}
      - shuffle: {seed: 1791716115833019512}
      - shard: {num_shards: 2, index: 0}
  windows:
  - from_windows:
      array: [0, 1, 2, 3, 4, 5, 6, 7, 8]
      size: 2
  - split:
      fractions: [0.5, 0.5]
      part: 1
