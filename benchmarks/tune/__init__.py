"""Times the planner's offers against each other, and refits the rates of their estimates to those times.

python -m benchmarks.tune TIMES.jsonl [LAYER...] [--family NAME]      checks offers and appends their times; needs a GPU
python -m benchmarks.tune TIMES.jsonl --fit [--rates NAME] [--write]  fits rates to the times; needs scipy

A layer is a scored case, or one of benchmarks/layers.py or benchmarks/tune/rows.py.
"""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path

from benchmarks.tune import fitting, measuring, rows
from harness.options import LAYOUTS
from solutions.ops.families import FAMILIES
from solutions.routing.routes import PASSES
from solutions.runtime import RATES

DTYPES = ("float32", "bfloat16")


def main(
    argv: Sequence[str] | None = None, layers: Sequence[str] = tuple(rows.LAYERS), families: Sequence[str] = ()
) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, names = parser.add_argument, [family.name for family in FAMILIES]
    rates = [*RATES, *(f"{table}.{key}" for table in RATES for key in vars(RATES[table]))]
    add("times", type=Path)
    add("layers", nargs="*", default=list(layers))
    add("--variants", type=int, default=4, help="the builds of each family for each pass (default: 4)")
    add("--family", action="append", choices=names, help="time its passes, and one build of each rival")
    add("--dtype", action="append", choices=DTYPES, help="time only this type; can repeat, as can the next two")
    add("--layout", action="append", choices=LAYOUTS)
    add("--pass", action="append", choices=PASSES, dest="passes")
    add("--fit", action="store_true", help="print the rates that fit the times best")
    add("--rates", action="append", choices=rates, metavar="TABLE[.KEY]", help="fit only these; can repeat")
    add("--write", action="store_true", help="put the fitted rates into solutions/runtime/rates.toml")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.layers) - set(rows.LAYERS):
        parser.error(f"there is no layer {min(unknown)!r}: choose from {', '.join(rows.LAYERS)}")
    if not arguments.fit:
        lasts = [layout == "channels_last" for layout in arguments.layout or LAYOUTS]
        forms = itertools.product(arguments.layers, arguments.dtype or DTYPES, lasts, arguments.passes or PASSES)
        wanted = arguments.family or families or names
        measuring.measure([rows.Row(*each) for each in forms], wanted, arguments.variants, arguments.times)
    elif not arguments.times.is_file():
        parser.error(f"{arguments.times} is not a file of times")
    else:
        fitting.refit(arguments.times, arguments.rates or list(RATES), arguments.write)
