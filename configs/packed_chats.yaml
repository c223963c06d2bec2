# yaml-language-server: $schema=schema.json
# Chats as byte tokens, whole in their rows, with a mask of the assistant's tokens:
#     jaxdata run packed_chats.yaml path='chats/*.jsonl'
vars:
  path: chats/*.jsonl
  length: 256
  batch_size: 8

mesh: {data: -1}

datasets:
  train:
    - read_json_lines: ${vars.path}
    - map: {fn: "steps.py:chat_bytes", host: true}
    - cache
    - pack: {length: "${vars.length}", whole: true, too_long: drop}
    - shuffle: {seed: 0}
    - repeat
    - batch: ${vars.batch_size}
    - prefetch_to_device: {sharding: data}
