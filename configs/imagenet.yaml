# yaml-language-server: $schema=schema.json
# ImageNet. The host decodes only what each crop needs; the device flips and normalizes.
# Preparing it takes the two tar files: jaxdata prepare imagenet.yaml manual_dir=FOLDER
# With an NVIDIA GPU and the extra nvjpeg, decode_on_host=false decodes on the card.
vars:
  batch_size: 256
  size: [224, 224]
  manual_dir: null
  decode_on_host: true

mesh: {data: -1}

datasets:
  train:
    - load: {name: imagenet2012, split: train, decode: false, manual_dir: "${vars.manual_dir}"}
    - shuffle: {seed: 0}
    - decode_random_crops: {size: "${vars.size}", seed: 1, host: "${vars.decode_on_host}"}
    - random_map:
        seed: 2
        fn:
          - random_flip_left_right
          - normalize: &statistics {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
    - batch: {batch_size: "${vars.batch_size}", drop_remainder: true}
    - prefetch_to_device: {sharding: data}

  validation:
    - load: {name: imagenet2012, split: validation, decode: false, manual_dir: "${vars.manual_dir}"}
    - decode_images: {size: "${vars.size}", fit: crop, short_side: 256}
    - map:
        fn:
          normalize: *statistics
    - batch: {batch_size: "${vars.batch_size}", pad_remainder: true}
    - prefetch_to_device: {sharding: data}
