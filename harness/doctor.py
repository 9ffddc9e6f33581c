"""Checks the GPU, the compilers and the cache, and says what to fix.

Exit status: 0 solutions can be judged here; 1 something must be fixed first.
"""

import platform
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from harness.build import ToolchainError, blame, compilers, toolchain
from harness.build.cache import cache_root, scratch_beside
from harness.build.headers import LEAST_FREE_BYTES
from harness.build.sources import Sources
from harness.cli import command
from harness.cli.text import printable
from harness.errors import UsageError, one_line
from harness.evaluation import evaluate
from harness.process import landlock

_REFERENCE = """
import torch
Model, get_inputs, get_init_inputs = torch.nn.Softplus, lambda: [torch.randn(64)], list
"""
_SOLUTION = """
from harness.process import shared_memory
print("private" if shared_memory.holder else "shared")
ModelNew = Model
"""


class Finding(NamedTuple):
    level: Literal["ok", "note", "fix"]
    text: str


def _versions() -> Iterator[Finding]:
    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    yield (
        Finding("ok", versions) if torch.__version__ >= "2.11" else Finding("fix", f"{versions}: install 2.11 or later")
    )


def _gpu() -> Iterator[Finding]:
    if not torch.cuda.is_available() and not any(Path("/dev").glob("nvidia[0-9]*")):
        yield Finding("note", "there is none, so CUDA runs under emulation, which gives verdicts and no times")
    elif not torch.version.cuda:
        yield Finding("fix", "this machine has one, but torch is a CPU build: install a CUDA build of torch")
    elif not torch.cuda.is_available():
        remedy = f"check CUDA_VISIBLE_DEVICES, and that the driver supports CUDA {torch.version.cuda}"
        yield Finding("fix", f"this machine has one, but torch does not see it: {remedy}")
    for index in range(torch.cuda.device_count()):
        try:
            torch.ones(1, device=f"cuda:{index}").sum().item()
            free, total = torch.cuda.mem_get_info(index)
            yield Finding("ok", f"{torch.cuda.get_device_name(index)}, with {free >> 30} of {total >> 30} GiB free")
        except RuntimeError as error:
            remedy = "free it, or hide it with CUDA_VISIBLE_DEVICES"
            yield Finding("fix", f"number {index} cannot run a kernel ({one_line(error)}): {remedy}")


def _host_compiler() -> Iterator[Finding]:
    toolchain.put_ninja_on_path()
    yield Finding("ok", toolchain.host_compiler_version())
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        yield Finding("fix", "Python's headers are missing: install them, on Debian or Ubuntu as python3-dev")


def _nvcc() -> Iterator[Finding]:
    try:
        toolkit = toolchain.find_toolkit(torch.version.cuda)
    except ToolchainError as error:
        if torch.cuda.is_available():
            raise
        yield Finding("note", f"CUDA that does not compile will be not_judged, since {error}")
        return
    if torch.version.cuda and toolkit.version.split(".")[0] != torch.version.cuda.split(".")[0]:
        remedy = "set CUDA_HOME to a toolkit of the same major version"
        yield Finding(
            "note", f"it is {toolkit.version} and torch has CUDA {torch.version.cuda}: if builds fail, {remedy}"
        )
    else:
        yield Finding("ok", f"{toolkit.version} in {toolkit.home}")


def _cache() -> Iterator[Finding]:
    with scratch_beside(cache_root() / "doctor" / "trial") as scratch:
        free = shutil.disk_usage(scratch).free
    if free < LEAST_FREE_BYTES:
        remedy = "make room, or set KERNELGAUGE_CACHE to another folder"
        yield Finding("note", f"{cache_root()} has {free >> 20} MiB free, too little to precompile headers: {remedy}")
    else:
        yield Finding("ok", f"{cache_root()}, with {free >> 30} GiB free")


def _build() -> Iterator[Finding]:
    on_gpu = torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as scratch:
        kind = Sources("control", {}, with_cuda=True, is_python_module=True)
        blame.require_sound_machine("", compilers.for_gpu if on_gpu else compilers.for_emulator, kind, Path(scratch))
    yield Finding("ok", f"a small kernel builds for the {'GPU' if on_gpu else 'emulator'}")


def _sandbox() -> Iterator[Finding]:
    try:
        level = landlock.require()
    except UsageError as error:
        yield Finding("note", str(error))
        return
    try:
        (record,) = evaluate(_REFERENCE, _REFERENCE + _SOLUTION, timing=False, stress=False)
        if record.status != "correct":
            raise UsageError(record.message)
        if (record.device != "cpu") != torch.cuda.is_available():
            raise UsageError("it does not see the GPU")
    except UsageError as error:
        yield Finding("fix", f"a right solution fails when it is confined: {error}")
        return
    yield Finding("ok", f"a confined solution passes, with Landlock of version {level}")
    if "shared" in (record.output or "").split():
        effect = "can reach your files in /dev/shm" if record.device != "cpu" else "cannot use multiprocessing's locks"
        yield Finding("note", f"it gets no /dev/shm of its own, and so {effect}: see docs/sandbox.md")


CHECKS: dict[str, Callable[[], Iterator[Finding]]] = {
    "versions": _versions,
    "GPU": _gpu,
    "C++": _host_compiler,
    "nvcc": _nvcc,
    "cache": _cache,
    "build": _build,
    "sandbox": _sandbox,
}


def _run(argv: Sequence[str] | None, check_kernels: Callable[[], bool] | None) -> int:
    parser = command.Parser("doctor", __doc__)
    if check_kernels:
        parser.add_argument("--kernels", action="store_true", help="also check and time a sample of the library's")
    arguments, faults = parser.parse_args(argv), False
    for name, check in CHECKS.items():
        try:
            findings = [] if check in (_build, _sandbox) and faults else list(check())
        except ToolchainError as error:
            findings = [Finding("fix", str(error))]
        for level, text in findings:
            print(f"{level:4}  {name:8}  {printable(text)}", flush=True)
        faults |= any(finding.level == "fix" for finding in findings)
    print("Fix what is marked, and run this again." if faults else "Solutions can be judged here.")
    if check_kernels and arguments.kernels and not faults and not check_kernels():
        print("A kernel has failed on this machine. Please report that, with all of this output.")
        return 1
    return int(faults)


def main(argv: Sequence[str] | None = None, check_kernels: Callable[[], bool] | None = None) -> int:
    return command.run(lambda: _run(argv, check_kernels))


if __name__ == "__main__":
    sys.exit(main())
