"""Writes problems/NAME, with a reference, cases and a small CUDA solution. It runs as it stands."""

import ast
import contextlib
import re
import shlex
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from harness.cli import command
from harness.errors import UsageError
from harness.evaluation import messages
from harness.judge.messages import Finding, Request
from harness.options import Options
from harness.problem.locate import Job
from harness.process.channel import Ended

TEMPLATES = Path(__file__).parent / "templates"

_PASS_THROUGH = b'''class ModelNew(Model):
    """A start: PyTorch does the work, and the kernel only copies its answer."""

    def forward(self, *arguments: object) -> object:
        answer = super().forward(*arguments)
        if not isinstance(answer, torch.Tensor) or answer.dtype not in C_TYPES:
            return answer
        x = answer.contiguous()
        y = torch.empty_like(x)
        launch(x, y, x.numel())
        return y
'''


def _checked(path: Path) -> bytes:
    """Returns the text of a KernelBench file, after checking it without running it."""
    try:
        tree = ast.parse(text := path.read_bytes())
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}") from None
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{path} is not Python: {error}") from None
    defined = {getattr(node, "name", None) or getattr(node, "id", None) for node in ast.walk(tree)}
    if missing := [name for name in ("Model", "get_inputs", "get_init_inputs") if name not in defined]:
        raise UsageError(f"{path} does not define {' or '.join(missing)}")
    return text


def _files(origin: Path | None) -> dict[str, bytes]:
    files = {name: (TEMPLATES / name).read_bytes() for name in ("reference.py", "solution.py", "kernel.cu")}
    if origin:
        files["reference.py"], files["kernel.cu"] = _checked(origin), (TEMPLATES / "copy.cu").read_bytes()
        files["solution.py"] = files["solution.py"].partition(b"class ModelNew")[0] + _PASS_THROUGH
    return files


def _note_size(job: Job) -> None:
    """Says if the problem is too large for a machine with no GPU. The audit reports whatever else is wrong with it."""
    with contextlib.suppress(Ended):
        for finding in messages("sizer", Request(job, Options()), Finding):
            print(f"But {finding.text}: use a GPU, or add small CHECK_CASES to reference.py.")


def _run(argv: Sequence[str] | None) -> int:
    parser = command.Parser("new", __doc__)
    parser.add_argument("name", metavar="NAME", help="letters, digits and underscores")
    parser.add_argument("--from", dest="origin", type=Path, metavar="FILE", help="start from a KernelBench file")
    parser.add_argument("--root", type=Path, default=Path(), help="the folder of problems/ (default: the current one)")
    arguments = parser.parse_args(argv)
    name = arguments.name.removeprefix("problems/").removesuffix("/")
    if not re.fullmatch(r"[A-Za-z0-9]\w*", name, re.ASCII):
        raise UsageError(f"the name {arguments.name!r} must be letters, digits and underscores")
    folder, files = arguments.root / "problems" / name, _files(arguments.origin)
    if folder.exists():
        raise UsageError(f"{folder} already exists: choose another name")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        Path(scratch, name).mkdir()
        for file, text in files.items():
            Path(scratch, name, file).write_bytes(text)
        Path(scratch, name).rename(folder)
    print(f"Wrote {', '.join(files)} in {folder}. Next:")
    print(*(f"  {parser.prefix}{tool} {shlex.quote(str(folder))}" for tool in ("audit", "eval")), sep="\n", flush=True)
    if arguments.origin:
        _note_size(Job(name, (folder / "reference.py").absolute(), solutions=()))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return command.run(lambda: _run(argv))


if __name__ == "__main__":
    sys.exit(main())
