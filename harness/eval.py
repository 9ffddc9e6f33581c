"""Checks solutions against a problem's reference, and times them against PyTorch.

Exit status: 0 all correct; 1 a solution failed; 2 bad usage or a broken problem; 3 something was not judged.
"""

import argparse
import io
import sys
import threading
from collections.abc import Sequence
from dataclasses import fields
from typing import NoReturn

from tqdm import tqdm

from harness import table
from harness.errors import UsageError
from harness.evaluation import Progress, stream
from harness.locate import locate
from harness.options import BASELINES, DEVICES, DTYPES, LAYOUTS, MODES, Options
from harness.record import Record


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see --help)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="python -m harness.eval", description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("problems", nargs="+", metavar="PROBLEM", help="a folder with reference.py, or one such file")
    add = parser.add_argument_group("what to run (the first four can repeat)").add_argument
    add("--solution", action="append", default=[], metavar="FILE", help="default: the folder's solution*.py")
    add("--case", action="append", dest="cases", metavar="NAME|all", help="default: the problem's first")
    add("--dtype", action="append", dest="dtypes", choices=DTYPES, help="default: the problem's own")
    add("--layout", action="append", dest="layouts", choices=LAYOUTS, help="default: channels_first")
    add("--backward", action="store_true", help="add the backward pass")
    add("--mode", choices=MODES, help="of dropout and batch norm (default: eval)")
    add("--device", choices=DEVICES, help="default: the GPU, if there is one")
    add = parser.add_argument_group("checking").add_argument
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
    add = parser.add_argument_group("timing and output").add_argument
    add("--baseline", action="append", dest="baselines", choices=(*BASELINES, "none"), help="can repeat (default: all)")
    add("--no-timing", action="store_false", dest="timing", help="only check")
    add("--profile", action="store_true", help="list each kernel that ran, with its time")
    add("--json", action="store_true", default=False, help="write one record a line, and nothing else, to stdout")
    return parser


class _ProgressLine:
    """A bar on a terminal. In a log, a line for each step that lasts."""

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

    def show(self, progress: Progress) -> None:
        self._text = f"{progress.done + 1}/{progress.total} {progress.doing}"
        if not self._bar.disable:
            self._bar.set_description_str(self._text)

    def close(self) -> None:
        self._stop.set()
        self._bar.close()


def exit_status(records: Sequence[Record]) -> int:
    statuses = {record.status for record in records} - {"correct"}
    return 0 if not statuses else 3 if statuses == {"not_judged"} else 1


def _run(argv: Sequence[str] | None) -> int:
    arguments = vars(_parser().parse_args(argv))
    if "baselines" in arguments:
        arguments["baselines"] = [name for name in arguments["baselines"] if name != "none"]
    options = Options(**{each.name: arguments[each.name] for each in fields(Options) if each.name in arguments})
    jobs = [locate(problem, arguments["solution"]) for problem in arguments["problems"]]
    records: list[Record] = []
    broken, progress = False, _ProgressLine()
    try:
        for item in (item for job in jobs for item in stream(job, options)):
            if isinstance(item, Progress):
                progress.show(item)
            elif isinstance(item, UsageError):
                broken = True
                tqdm.write(f"error: {item}", sys.stderr)
            else:
                records.append(item)
                if arguments["json"]:
                    tqdm.write(item.to_json(), sys.stdout)
                    sys.stdout.flush()
    finally:
        progress.close()
        if records and not arguments["json"]:
            print(table.render(records))
    return 2 if broken else exit_status(records)


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(argv)
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        sys.stdout = io.StringIO()  # The reader has gone, and flushing at exit would fail again.
        return 141


if __name__ == "__main__":
    sys.exit(main())
