# yaml-language-server: $schema=schema.json
# The quickstart on MNIST. Digits are not mirrored: they are turned and moved a little.
extends: quickstart.yaml

vars:
  dataset: mnist

datasets:
  train:
    random_map:
      fn:
        - random_affine: {max_degrees: 10, max_offset: 0.08}
        - to_float
