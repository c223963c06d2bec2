# yaml-language-server: $schema=schema.json
# Two corpora as byte tokens, mixed by weights that change at row 1,600:
#     jaxdata run scheduled_mixture.yaml web='web/*.txt' books='books/*.txt'
vars:
  web: web/*.txt
  books: books/*.txt
  length: 256
  batch_size: 8

mesh: {data: -1}

datasets:
  _web:
    - read_text_lines: ${vars.web}
    - map: {fn: "steps.py:line_bytes", host: true, batched: true}
    # With the tokens stored, packed rows are indexed: a run resumes in constant time.
    - cache
    - pack: ${vars.length}
    - shuffle: {seed: 0}
    - repeat
  _books:
    - read_text_lines: ${vars.books}
    - map: {fn: "steps.py:line_bytes", host: true, batched: true}
    - cache
    - pack: ${vars.length}
    - shuffle: {seed: 0}
    - repeat
  train:
    # Rows are mixed, and not documents, so the weights are shares of tokens.
    - sample_from_datasets:
        datasets: [_web, _books]
        weights: {"0": [0.9, 0.1], "1600": [0.2, 0.8]}
        seed: 1
    - batch: ${vars.batch_size}
    - prefetch_to_device: {sharding: data}
