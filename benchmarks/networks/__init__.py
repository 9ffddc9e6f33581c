"""Times real networks with and without our kernels. Needs a GPU and `.[networks]`.

python -m benchmarks.networks [NETWORK...] [--variant plain|channels_last|compiled]... [--steps N] [--rules]
python -m benchmarks.networks --fuse [NETWORK...] [--steps N] [--mma-sync] [--max-autotune] [--records FILE]
python -m benchmarks.networks --sizes|--restart [NETWORK...]
python -m benchmarks.networks --train RECORDS.jsonl [NETWORK...] [--variant plain|channels_last]... [--steps N]

The first times a forward and a backward pass under bfloat16 autocast, with `solutions.accelerate` and without. The
second times inference in bfloat16 and channels last, under `solutions.fuse` and under `torch.compile`, with CUDA graphs
and without. Both sides have `cudnn.benchmark`, and they take turns. The host waits for the GPU after every N steps: 1
is a loop that reads each result, and more lets the host run ahead. Errors are relative L2 distances from float32, of
the output and in training of all gradients together. The third times first calls under `solutions.fuse`: on new sizes,
or in a new process with warm caches. The fourth times training steps under `solutions.fuse` and under `torch.compile`,
in CUDA graphs and with an optimizer, and adds a record of each to the file.
"""

import argparse
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.networks import fused_training, inference, serving, training
from benchmarks.networks.models import NETWORKS
from solutions.geometry.machine import MMA_SYNC


def _print_table(titles: str, named: int, rows: Iterable[Sequence[str]]) -> None:
    """The first `named` columns hold names, and the others numbers."""
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print(f"| {titles.replace('|', ' | ')} |\n|" + " --- |" * named + " ---: |" * (titles.count("|") + 1 - named))
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def _kept(record: dict[str, Any], path: Path | None) -> dict[str, Any]:
    if path:
        with path.open("a", encoding="utf-8") as records:
            print(json.dumps(record), file=records)
    return record


def _trained(arguments: argparse.Namespace) -> Iterator[list[str]]:
    """Each record is kept as it comes. A sequence has one layout."""
    for name in arguments.networks or fused_training.DEFAULT:
        variants = arguments.variant or ("plain", "channels_last")
        for last in dict.fromkeys(each == "channels_last" and len(NETWORKS[name].shape) > 3 for each in variants):
            record = fused_training.measure(name, last, arguments.steps, arguments.report)
            yield fused_training.cells(_kept(record, arguments.train))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    known = ", ".join(NETWORKS)
    parser.add_argument("networks", nargs="*", metavar="NETWORK", help=f"of {known} (default: a usual set)")
    work = parser.add_mutually_exclusive_group()
    work.add_argument("--fuse", action="store_true", help="time inference under solutions.fuse")
    work.add_argument("--sizes", action="store_true", help=f"vary the size, for {' or '.join(serving.VARIED)}")
    work.add_argument("--restart", action="store_true", help="time the first call of a process with warm caches")
    work.add_argument("--train", type=Path, metavar="RECORDS", help="time training under solutions.fuse")
    parser.add_argument("--mma-sync", action="store_true", help="on Hopper, take the kernels that other GPUs get")
    parser.add_argument("--max-autotune", action="store_true", help="with --fuse, let the compiler tune and freeze")
    parser.add_argument("--records", type=Path, metavar="FILE", help="with --fuse, add a record of each run to it")
    parser.add_argument("--variant", action="append", choices=training.VARIANTS, help="default: all")
    parser.add_argument("--steps", type=int, default=1, metavar="N", help="between waits for the GPU (default: 1)")
    parser.add_argument("--rules", action="store_true", help="give accelerate no example input")
    parser.add_argument("--report", action="store_true", help="also print which layers run our kernels")
    arguments = parser.parse_args()
    if unknown := set(arguments.networks) - NETWORKS.keys():
        parser.error(f"unknown network {min(unknown)!r}: choose from {known}")
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, but is {arguments.steps}")
    if (arguments.fuse or arguments.sizes or arguments.restart) and (arguments.variant or arguments.rules):
        parser.error("--variant and --rules are for training alone")
    if arguments.train and (arguments.rules or "compiled" in (arguments.variant or ())):
        parser.error("--rules and --variant compiled are for accelerate alone")
    if (arguments.max_autotune or arguments.records) and not arguments.fuse:
        parser.error("--max-autotune and --records are for --fuse alone")
    if arguments.sizes and not set(arguments.networks) <= serving.VARIED.keys():
        parser.error(f"--sizes takes {' and '.join(serving.VARIED)}")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    torch.backends.cudnn.benchmark = True
    steps, report = arguments.steps, arguments.report
    if arguments.mma_sync:
        os.environ[MMA_SYNC] = "1"
    if arguments.sizes:
        return _print_table(serving.SIZES_TITLES, 1, map(serving.on_sizes, arguments.networks or serving.VARIED))
    if arguments.restart:
        starts = (row for name in arguments.networks or ["resnet50"] for row in serving.on_restart(name))
        return _print_table(serving.RESTART_TITLES, 2, starts)
    if arguments.train:
        return _print_table(fused_training.TITLES, 2, _trained(arguments))
    if arguments.fuse:
        names = arguments.networks or inference.DEFAULT
        records = (_kept(inference.measure(n, steps, report, arguments.max_autotune), arguments.records) for n in names)
        return _print_table(inference.TITLES, 1, map(inference.cells, records))
    rows = (
        training.measure(name, variant, steps, arguments.rules, report)
        for variant in arguments.variant or training.VARIANTS
        for name in arguments.networks or training.DEFAULT
    )
    _print_table(training.TITLES, 2, rows)
