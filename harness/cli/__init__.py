"""What the commands share: their flags, their progress line and their tables."""
