# yaml-language-server: $schema=schema.json
# A table of numbers, to predict one column from the others:
# jaxdata run csv.yaml path=housing.csv target=medv
vars:
  path: data/table.csv
  target: target
  batch_size: 32

datasets:
  _rows:
    - read_csv: ${vars.path}
    - map:
        fn:
          steps.py:features_and_label: {target: "${vars.target}"}

  train:
    - from: _rows
    - split: {fractions: [0.8, 0.2], seed: 0, part: 0}
    - shuffle: {seed: 0}
    - batch: {batch_size: "${vars.batch_size}", drop_remainder: true}

  test:
    - from: _rows
    - split: {fractions: [0.8, 0.2], seed: 0, part: 1}
    - batch: {batch_size: "${vars.batch_size}", pad_remainder: true}
