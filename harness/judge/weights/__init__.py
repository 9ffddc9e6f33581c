"""Finds out which of a solution's tensors are the reference's weights, and how to give it new ones."""
