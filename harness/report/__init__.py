"""Sums up stored records, and compares two runs. `python -m harness.report` is its command."""
