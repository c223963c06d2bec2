# yaml-language-server: $schema=schema.json
# Pascal VOC. Boxes move with the image, and objects["bbox_valid"] marks those that are left.
vars:
  batch_size: 16
  most_boxes: 50  # An image with more is an error, unless pad_to has `cut: true`.

mesh: {data: -1}

datasets:
  train:
    - load: {name: voc/2007, split: train, decode: false}
    - shuffle: {seed: 0}
    - map:
        host: true
        fn:
          decode_image: {size: [320, 320], fit: pad}
    - pad_to:
        # The names are the fields that vary in length. `labels` lists an image's classes.
        lengths: {objects: "${vars.most_boxes}", labels: 20, labels_no_difficult: 20}
    - random_map:
        seed: 1
        fn:
          - random_resized_crop: {size: [256, 256], scale: [0.4, 1.0]}
          - random_flip_left_right
          - random_color_jitter: {brightness: 0.3, contrast: 0.3, saturation: 0.3, hue: 0.02}
          - to_float
    - batch: {batch_size: "${vars.batch_size}", drop_remainder: true}
    - prefetch_to_device: {sharding: data}
