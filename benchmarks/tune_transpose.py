"""Runs `benchmarks.tune` on the cases of conv_transpose3d, and keeps no times."""

import os
import sys

from benchmarks.tune import main
from problems.conv_transpose3d.reference import CASES

if __name__ == "__main__":
    main([os.devnull, *sys.argv[1:]], list(CASES))
