"""Reads, stores and sums up many records."""
