"""Runs processes that start quickly, stay within limits and leave nothing behind. No module here imports torch."""
