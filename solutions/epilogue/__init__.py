"""Chains of operations that run on a convolution's sums, as data and as device code."""
