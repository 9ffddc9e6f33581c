"""Runs `benchmarks.tune` on the passes that a stencil takes."""

from benchmarks.tune import main

if __name__ == "__main__":
    main(families=("stencil", "pool_stencil"))
