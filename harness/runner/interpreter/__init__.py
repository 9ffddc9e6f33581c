"""Runs Triton's kernels without a GPU. Every module here imports Triton."""
