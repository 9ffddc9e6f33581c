"""Gives the commands their flags, their progress line and their exit status."""

import argparse
import io
import sys
import threading
from collections.abc import Callable, Collection
from dataclasses import fields
from typing import Any, NoReturn

from tqdm import tqdm

from harness.cli.text import printable
from harness.errors import UsageError
from harness.options import BASELINES, DEVICES, DTYPES, LAYOUTS, MODES, Options


class Parser(argparse.ArgumentParser):
    prefix = "python -m harness."  # What the user has typed before the command's name.

    def __init__(self, name: str, description: str | None) -> None:
        super().__init__(
            f"{self.prefix}{name}", description=description, formatter_class=argparse.RawDescriptionHelpFormatter
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see --help)")


def count(text: str) -> int:
    """The type of a flag that takes a positive integer."""
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but is {number}")
    return number


def add_options(parser: Parser, only: Collection[str] = ()) -> None:
    """Adds a flag for each field of Options, or `only` these flags."""

    def group(title: str) -> Callable[..., object]:
        add = parser.add_argument_group(title, argument_default=argparse.SUPPRESS).add_argument
        return lambda flag, **keywords: (flag in only or not only) and add(flag, **keywords)

    add = group("what to run (--case, --dtype and --layout can repeat)")
    add(
        "--case", action="append", dest="cases", metavar="NAME|all", help="default: " + ("all" if only else "the first")
    )
    add("--dtype", action="append", dest="dtypes", choices=DTYPES, help="default: the problem's own")
    add("--layout", action="append", dest="layouts", choices=LAYOUTS, help="default: channels_first")
    add("--backward", action="store_true", help="add the backward pass")
    add("--mode", choices=MODES, help="of dropout and batch norm (default: eval)")
    add("--device", choices=DEVICES, help="default: the GPU, if there is one")
    add("--shrink", action="store_true", help="with no GPU, judge a case that is too large at smaller sizes")
    add("--kernelbench", action="store_true", help="follow KernelBench's conventions, and add its own rule's verdict")
    confined = "confine every solution, or none (default: replies, and those of batch --solutions)"
    add("--sandbox", action=argparse.BooleanOptionalAction, help=confined)
    add = group("checking")
    add("--seed", type=int, help="replay a record's draws (default: a fresh seed)")
    add("--atol", type=float, help="override the derived absolute tolerance")
    add("--rtol", type=float, help="override the derived relative tolerance")
    add("--no-tf32", action="store_false", dest="tf32", help="ask for true float32")
    add("--no-stress", action="store_false", dest="stress", help="leave out inputs of mixed signs and extreme scales")
    add("--frozen-weights", action="store_true", help="build a new model for each draw of weights")
    add("--only-case", action="store_true", help="leave out the problem's other shapes")
    add("--require-custom", action="store_true", help="reject a solution whose own kernels take under half its time")
    add("--timeout", type=float, metavar="SECONDS", help=f"a solution's time in one run (default: {Options.timeout:g})")
    add("--build-timeout", type=float, metavar="SECONDS", help=f"and its builds' (default: {Options.build_timeout:g})")
    add = group("timing")
    add("--baseline", action="append", dest="baselines", choices=(*BASELINES, "none"), help="can repeat (default: all)")
    add("--no-timing", action="store_false", dest="timing", help="only check")
    add("--timing-seconds", type=float, metavar="SECONDS", help="for one run's rounds (default: 2, and 6 on a CPU)")
    limit = f"after which a run goes without torch.compile (default: {Options.compile_timeout:g})"
    add("--compile-timeout", type=float, metavar="SECONDS", help=limit)
    add(
        "--profile",
        action="store_true",
        help="list each kernel that ran, with its time, registers, spills and occupancy",
    )
    add("--ncu", action="store_true", help="add counters from Nsight Compute, and what bounds each kernel")


def add_machines(parser: Parser) -> None:
    """Adds the flags that say where many solutions are graded."""
    parser.add_argument("--jobs", type=count, metavar="N", help="builds at once (default: a core each)")
    parser.add_argument("--ray", metavar="ADDRESS|local", help="run on a Ray cluster")


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {each.name: getattr(arguments, each.name) for each in fields(Options) if each.name in arguments}


def options_of(arguments: argparse.Namespace) -> Options:
    return Options.of(given_options(arguments))


class ProgressLine:
    """Shows a bar on a terminal. In a log, it writes a line for each step that lasts."""

    def __init__(self) -> None:
        self._bar = tqdm(
            desc="starting", leave=False, disable=None, bar_format="[{elapsed}] {desc}", dynamic_ncols=True
        )
        self._text, self._stop = "starting", threading.Event()
        threading.Thread(target=self._tick, daemon=True).start()

    def _tick(self) -> None:
        shown = None
        while not self._stop.wait(5 if self._bar.disable else 1):
            self._bar.refresh()
            if self._bar.disable and self._text != shown:
                print(shown := self._text, file=sys.stderr, flush=True)

    def show(self, text: str) -> None:
        self._text = printable(text)
        if not self._bar.disable:
            self._bar.set_description_str(self._text)

    def write(self, text: str) -> None:
        """Writes to stdout without breaking the bar."""
        tqdm.write(text, sys.stdout)
        sys.stdout.flush()

    def close(self) -> None:
        self._stop.set()
        self._bar.close()


def report(error: object) -> None:
    note(f"error: {error}")


def note(text: str) -> None:
    """Writes to stderr. Further lines, such as a compiler's, are indented, so none can pass for another message."""
    tqdm.write(printable(text, keep="\n").replace("\n", "\n  "), sys.stderr)


class Errors(set[str]):
    """Collects the errors after which a command goes on."""

    def report(self, error: object) -> None:
        """Prints an error only once, though many runs may meet it."""
        if str(error) not in self:
            self.add(str(error))
            report(error)


def run(work: Callable[[], int]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = work()
        sys.stdout.flush()
        return status
    except UsageError as error:
        report(error)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        sys.stdout = io.StringIO()  # The reader has gone, and flushing at exit would fail again.
        return 141
    except OSError as error:
        report(error)
        try:
            sys.stdout.flush()
        except OSError:
            sys.stdout = io.StringIO()  # Its disk is full, and flushing at exit would fail again.
        return 2
