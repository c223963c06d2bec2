"""YAML to recipes.

`yaml_text` reads a file as `nodes`. `compose` applies extensions, overrides and variables, `steps`
checks each step against its function's `signatures`, and `build` makes the calls.
"""
