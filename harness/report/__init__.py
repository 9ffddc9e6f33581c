"""Sums up stored records, and ranks and compares runs. `python -m harness.report` is its command."""
