version: 1
datasets:
  boxes:
  - from_tensors:
      tree:
        boxes:
        - [0, 0, 1, 1]
        - [0, 0, 0, 1]
  - pad_to:
      lengths: {boxes: 1}
