"""Each loader's form of the recipes. A side is imported only in its own process, and has:

- `PACKAGES`, the distributions whose versions are reported;
- `settings(job)`, a dict from a description to the keyword arguments that are worth a trial;
- `batches(job, **settings)`, a generator of dicts of arrays, endless but for `tfds`;
- if it runs `scan`, `scanner(job, step, count)`: a function from a carry to the carry after that
  many batches.
"""
