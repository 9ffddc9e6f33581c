"""Runs a chain with no convolution, as one pass over memory."""
