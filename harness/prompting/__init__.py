"""Writes the prompt that asks a language model for a solution, or for a better one."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.errors import UsageError
from harness.evaluation import Solution, Source, is_path, visible_gpus
from harness.options import Options
from harness.problem import reply, submission
from harness.problem.languages import LANGUAGES
from harness.problem.locate import find_reference, or_bundled
from harness.problem.source import used_files
from harness.prompting.feedback import feedback, fenced
from harness.prompting.rules import rules
from harness.record import Record

Verdict = Record | Mapping[str, Any]


@functools.cache
def _own_gpu() -> str:
    return next((gpu.description for gpu in visible_gpus()), "an NVIDIA GPU")


def _files_of(solution: Solution) -> dict[str, str]:
    """Returns the code of a solution in any form that `evaluate` takes. A reply with no code has none."""
    if isinstance(solution, Mapping):
        return {str(name): str(text) for name, text in solution.items()}
    if not isinstance(solution, str | os.PathLike):
        raise UsageError(
            f"a solution must be a path, text, or a mapping of file names to text, but is {solution!r:.100}"
        )
    helpers, text = {}, str(solution)
    if is_path(solution):
        entry = submission.entry_at(or_bundled(Path(solution))).resolve()
        beside = (path for path in used_files(entry, library=None) if path != entry and path.name != "reference.py")
        if entry.suffix == ".py":  # A reply has no helpers, and must not get the user's files by naming them.
            helpers = {os.path.relpath(path, entry.parent): submission.read_text(path) for path in beside}
        text = submission.read_text(entry)
    return {submission.ENTRY: code, **helpers} if (code := reply.source_of(text)) else {}


def _records_of(given: Verdict | Sequence[Verdict]) -> list[Record]:
    listed: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    try:
        records = [each if isinstance(each, Record) else Record.from_dict(each) for each in listed]
    except (TypeError, ValueError) as error:
        raise UsageError(f"the record must be a Record, its dict or a list of them: {error}") from None
    if not records:
        raise UsageError("the list of records is empty")
    return records


def _last_turn(solution: Solution, records: list[Record]) -> list[str]:
    files = _files_of(solution)
    code = [
        f"{name}:\n\n" * (len(files) > 1) + fenced(text, "python" if name.endswith(".py") else "cpp")
        for name, text in files.items()
    ]
    return [*["## Your last solution"] * bool(code), *code, "## Its result", feedback(records)]


def prompt(
    problem: Source,
    solution: Solution | None = None,
    record: Verdict | Sequence[Verdict] | None = None,
    *,
    language: str = "cuda",
    gpu: str | None = None,
    **options: Any,
) -> str:
    """Returns a prompt with the problem's reference, the rules, the GPU and a worked example in this `language`.

    With an earlier `solution` and its `record`, or all its records, it is the prompt for the next turn. `options` are
    those that `evaluate` will get, and the rules follow them. `gpu` describes another GPU than this machine's.
    """
    chosen = Options.of(options)
    if language not in LANGUAGES:
        raise UsageError(f"unknown language {language!r}: choose from {', '.join(LANGUAGES)}")
    if (solution is None) != (record is None):
        raise UsageError("the prompt for a next turn needs both the earlier solution and its record")
    if not isinstance(problem, str | os.PathLike):
        raise UsageError(f"the problem must be a path or source text, but is {problem!r:.100}")
    is_text = isinstance(problem, str) and "\n" in problem
    reference = str(problem) if is_text else submission.read_text(find_reference(problem)[1])
    if not re.search(r"\bModel\b", reference):
        raise UsageError(f"the problem{'' if is_text else f' {problem}'} does not define Model")
    records = [] if record is None else _records_of(record)
    gpu = gpu or next((each.device for each in records if each.device not in ("cpu", "")), None) or _own_gpu()
    blocks = [
        f"Make the PyTorch model below faster, with {LANGUAGES[language].title} kernels of your own. "
        "Write a class `ModelNew` that takes the same arguments as `Model`, in its constructor and in `forward`, "
        "and gives the same results.",
        f"The GPU: {gpu}.",
        "## The model",
        fenced(reference, "python"),
        "## What is checked",
        "\n".join(f"- {rule}" for rule in rules(chosen, reference)),
        "## An example, for another model",
        (Path(__file__).parent / "example.md").read_text(encoding="utf-8").strip(),
        (Path(__file__).parent / f"{language}.md").read_text(encoding="utf-8").strip(),
        *([] if solution is None else _last_turn(solution, records)),
        "## Your answer",
        "End your reply with one fenced block of Python that holds the whole file, imports included. Only the last "
        "block that defines `ModelNew` is run. Leave out tests and benchmarks.",
    ]
    return "\n\n".join(blocks) + "\n"
