"""Says what a confined solution may reach, and confines its runner to that."""

import contextlib
import os
import shutil
import site
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from harness.build import headers, toolchain
from harness.build.cache import FAILED_BUILDS
from harness.build.errors import ToolchainError
from harness.problem.locate import ROOT
from harness.process import landlock
from harness.process.landlock import Access
from harness.runner.requests import Sandbox

SYSTEM = "/usr /bin /sbin /lib /lib32 /lib64 /proc /sys /dev/urandom /dev/random"
SETTINGS = "alternatives ld.so.cache ld.so.conf ld.so.conf.d localtime nsswitch.conf os-release passwd group"
DEVICES = ("null", "zero", "full", "nvidia*", "dxg")
CACHES = ("XDG_CACHE_HOME", "KERNELGAUGE_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")


def _installed() -> Iterator[Path]:
    """Yields the places of Python, its packages, this project and the compilers."""
    for prefix in {sys.prefix, sys.base_prefix}:  # An environment may lie in a folder that also holds other things.
        yield from (Path(prefix, name) for name in ("bin", "lib", "lib64", "include", "pyvenv.cfg"))
    yield from map(Path, (*site.getsitepackages(), site.getusersitepackages(), *torch.__path__))
    yield from (ROOT / name for name in ("harness", "solutions", "kernelgauge"))
    yield from map(Path, filter(None, map(shutil.which, (toolchain.host_compiler().split()[0], "ninja"))))
    with contextlib.suppress(ToolchainError):
        yield toolchain.find_toolkit(torch.version.cuda).home


def _rules(sandbox: Sandbox) -> Iterator[tuple[Path, Access]]:
    installed = list(_installed())
    bytecode = [Path(f"{sys.pycache_prefix}{path}") for path in installed if sys.pycache_prefix]
    system = [*map(Path, SYSTEM.split()), *(Path("/etc", name) for name in SETTINGS.split())]
    yield from ((path, Access.READ) for path in (*system, *installed, *bytecode, headers.folder(), *sandbox.readable))
    yield from ((path, Access.LIST) for path in (ROOT, *sandbox.listed))
    yield from ((path, Access.OF_A_FILE) for name in DEVICES for path in Path("/dev").glob(name))
    yield sandbox.scratch, Access.OWN
    yield sandbox.buffers, Access.READ_FILE | Access.WRITE_FILE
    if any(Path("/dev").glob("nvidia*")):
        # The driver names its threads, and shares memory between processes through files.
        yield Path("/proc/self/task"), Access.WRITE_FILE | Access.TRUNCATE
        yield Path("/dev/shm"), Access.READ_FILE | Access.WRITE_FILE | Access.MAKE_FILE | Access.TRUNCATE


def enter(sandbox: Sandbox) -> None:
    """Call it while this process has one thread, since no other would be confined."""
    headers.keep_to_existing()
    landlock.restrict(list(_rules(sandbox)))
    os.chdir(sandbox.scratch)
    os.environ.update({name: str(sandbox.scratch) for name in ("HOME", "TMPDIR", FAILED_BUILDS)})
    os.environ.update({name: str(sandbox.scratch / name.lower()) for name in CACHES})
    tempfile.tempdir, sys.dont_write_bytecode = None, True
