# yaml-language-server: $schema=schema.json
# Lines of text as byte tokens, packed into full rows: jaxdata run packed_text.yaml path='*.txt'
vars:
  path: data/*.txt
  length: 256
  batch_size: 8

mesh: {data: -1}

datasets:
  train:
    - read_text_lines: ${vars.path}
    - map: {fn: "steps.py:byte_tokens", host: true}
    # With the tokens stored, packed rows are indexed: a run resumes in constant time.
    - cache
    - shuffle: {seed: 0}
    - pack: ${vars.length}
    - batch: {batch_size: "${vars.batch_size}", drop_remainder: true}
    - prefetch_to_device: {sharding: data}
