"""Holds what the commands share: their flags, their progress line and their tables."""
