"""From YAML to recipes: read, extend, override, check, and only then build."""
