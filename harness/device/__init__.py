"""Provides memory that processes share, and clocks, on the GPU or the CPU."""
