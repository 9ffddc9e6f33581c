"""Grades many solutions, resumably. `python -m harness.batch` is its command."""
