"""Implicit GEMMs in which some warps stage tiles from either layout and the others multiply them."""

from solutions.kernels.dense.packing import gemm_family
from solutions.kernels.dense.staged import search, weights

STAGED = gemm_family("staged", search.tilings, weights.tilings, remake=search.remade)
