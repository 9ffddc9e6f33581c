"""Runs `benchmarks.tune` on the passes that the dense kernels or the boxes take."""

from benchmarks.tune import main

if __name__ == "__main__":
    main(families=("staged", "phased", "gather", "box"))
