"""Times real networks with and without our kernels. Needs a GPU and `.[networks]`.

python -m benchmarks.networks [NETWORK...] [--variant plain|channels_last|compiled]... [--steps N] [--rules] [--report]
python -m benchmarks.networks --fuse [NETWORK...] [--steps N] [--report]

The first times a forward and a backward pass under bfloat16 autocast, with `solutions.accelerate` and without. The
second times inference in bfloat16 and channels last, under `solutions.fuse` and under `torch.compile`, with CUDA graphs
and without. Both sides have `cudnn.benchmark`, and they take turns. The host waits for the GPU after every N steps: 1
is a loop that reads each result, and more lets the host run ahead. Errors are relative L2 distances from float32, of
the output and in training of all gradients together.
"""

import argparse
from collections.abc import Iterable, Sequence

import torch

from benchmarks.networks import inference, training
from benchmarks.networks.models import NETWORKS


def _print_table(titles: str, named: int, rows: Iterable[Sequence[str]]) -> None:
    """The first `named` columns hold names, and the others numbers."""
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print(f"| {titles.replace('|', ' | ')} |\n|" + " --- |" * named + " ---: |" * (titles.count("|") + 1 - named))
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    known = ", ".join(NETWORKS)
    parser.add_argument("networks", nargs="*", metavar="NETWORK", help=f"of {known} (default: those in the docs)")
    parser.add_argument("--fuse", action="store_true", help="time inference under solutions.fuse")
    parser.add_argument("--variant", action="append", choices=training.VARIANTS, help="default: all")
    parser.add_argument("--steps", type=int, default=1, metavar="N", help="between waits for the GPU (default: 1)")
    parser.add_argument("--rules", action="store_true", help="give accelerate no example input")
    parser.add_argument("--report", action="store_true", help="also print which layers run our kernels")
    arguments = parser.parse_args()
    if unknown := set(arguments.networks) - NETWORKS.keys():
        parser.error(f"unknown network {min(unknown)!r}: choose from {known}")
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, but is {arguments.steps}")
    if arguments.fuse and (arguments.variant or arguments.rules):
        parser.error("--variant and --rules are for training, and cannot be used with --fuse")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    torch.backends.cudnn.benchmark = True
    steps, report = arguments.steps, arguments.report
    if arguments.fuse:
        names = arguments.networks or inference.DEFAULT
        return _print_table(inference.TITLES, 1, (inference.measure(name, steps, report) for name in names))
    rows = (
        training.measure(name, variant, steps, arguments.rules, report)
        for variant in arguments.variant or training.VARIANTS
        for name in arguments.networks or training.DEFAULT
    )
    _print_table(training.TITLES, 2, rows)
