"""Checks, times and grades GPU kernels. `kernelgauge COMMAND --help` describes a command."""

import argparse
import sys
from collections.abc import Sequence

from kernelgauge.packages import ShadowedError, resolve

COMMANDS = {
    "eval": ("harness.eval", "check and time solutions to a problem"),
    "batch": ("harness.batch.__main__", "grade many solutions, resumably"),
    "serve": ("harness.service.command", "grade over HTTP, for trainers and agents"),
    "report": ("harness.report.__main__", "sum up a batch's records, or rank and compare runs"),
    "prompt": ("harness.prompting.command", "print the prompt that asks a model for a solution"),
    "new": ("harness.new", "start a new problem"),
    "audit": ("harness.audit", "say whether a problem can tell right from wrong"),
    "leaderboard": ("harness.leaderboard", "render the stored runs"),
    "cache": ("harness.cache", "show or clear the cache of builds and timed choices"),
    "doctor": ("kernelgauge.doctor", "check the GPU, the compilers and the cache, and our kernels"),
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser("kernelgauge", description=__doc__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (_, purpose) in COMMANDS.items():
        commands.add_parser(name, help=purpose)
    module, _ = COMMANDS[parser.parse_args(words[:1] or ["--help"]).command]
    try:
        resolve("harness.cli.command:Parser").prefix = "kernelgauge "
    except ShadowedError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return resolve(f"{module}:main")(words[1:])


if __name__ == "__main__":
    sys.exit(main())
