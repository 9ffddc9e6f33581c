"""The bundled problems: a folder each, with `reference.py` and its solutions."""
