"""Finds a problem and its solutions, loads and hashes their files, and builds their models."""
