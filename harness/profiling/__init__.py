"""Says what each of a solution's kernels takes of a GPU, and what bounds it."""
