"""Makes what a kernel language compiles count as a build: in the time limits, and in the verdict if it fails."""

import functools
import os
from collections.abc import Callable
from typing import Any

from harness.build.journal import JOURNAL, BuildEvent

failures: list[Exception] = []  # They are raised as they are, since autotuners catch some.
on_any_machine: list[Exception] = []  # Errors inside a language that do not come from the lack of a GPU.


def as_build(function: Callable[..., Any]) -> Callable[..., Any]:
    runner = os.getpid()

    def notify(event: BuildEvent) -> None:
        if os.getpid() == runner:  # An autotuner forks, and may kill a child between its two events.
            JOURNAL.notify(event)

    @functools.wraps(function)
    def build(*arguments: Any, **keywords: Any) -> Any:
        notify("building")
        try:
            return function(*arguments, **keywords)
        finally:
            notify("built")

    return build


def noting_failures(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def noting(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            if not isinstance(error, OSError | MemoryError):
                failures.append(error)
            raise

    return noting
