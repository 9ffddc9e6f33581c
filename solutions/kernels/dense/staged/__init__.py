"""Implicit GEMMs in which some warps stage tiles from either layout and the others multiply them."""

from solutions.kernels.dense.packing import gemm_family
from solutions.kernels.dense.staged import gemm, weights

STAGED = gemm_family("staged", gemm.tilings, weights.tilings, remake=gemm.remade)
