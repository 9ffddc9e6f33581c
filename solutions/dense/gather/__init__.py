"""Implicit GEMMs that gather each tap from channels last. They serve any GPU from sm_80, and what no tile suits."""

from solutions.dense.gather import gemm, weights
from solutions.dense.packing import gemm_family

GATHER = gemm_family("gather", gemm.tilings, weights.tilings)
