"""Processes that start quickly, stay within limits and leave nothing behind. Nothing here imports torch at the top."""
