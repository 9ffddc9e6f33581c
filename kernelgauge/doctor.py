"""Joins the harness's checks of the machine with the check of the kernels, which the harness cannot import."""

from collections.abc import Sequence

from kernelgauge.packages import resolve


def main(argv: Sequence[str] | None = None) -> int:
    return resolve("harness.doctor:main")(argv, lambda: resolve("solutions.checkup:check_kernels")())
