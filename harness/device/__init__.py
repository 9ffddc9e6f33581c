"""Memory shared between processes, and clocks, on the GPU or the CPU."""
