"""Asks the compiler which files a build reads."""

import os
import re
import shlex
import subprocess
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from torch.utils import cpp_extension

from harness.build import headers, toolchain
from harness.build.sources import Sources, write_files

_MAKE_WORD = re.compile(r"(?:\\ |\S)+")


def _without_toolchain(paths: Iterable[Path], scratch: Path) -> set[Path]:
    """Leaves out the build's own files, and the thousands of headers for which the toolchain's versions stand."""
    folders = [
        str(scratch),
        str(headers.folder()),
        "/usr/include",
        "/usr/lib/gcc",
        sysconfig.get_path("include"),
        *cpp_extension.include_paths(),
    ]
    if cpp_extension.CUDA_HOME:
        folders += [f"{cpp_extension.CUDA_HOME}/{name}" for name in ("include", "targets")]
    known = tuple(f"{spelled(folder)}/" for folder in folders for spelled in (os.path.normpath, os.path.realpath))
    return {path for path in paths if not str(path).startswith(known)}


def of_build(scratch: Path) -> set[Path]:
    """Returns the files that the finished build in `scratch` has read, other than its translation units."""
    folders = [file.parent for file in scratch.rglob("build.ninja")]  # The halves of a unit each have their own.
    listing = b"".join(subprocess.check_output(["ninja", "-t", "deps"], cwd=folder) for folder in folders)
    names = [line.strip() for line in os.fsdecode(listing).splitlines() if line.startswith(" ")]
    return _without_toolchain((Path(os.path.normpath(scratch / name)) for name in names), scratch)


def linked(sources: Sources) -> set[Path]:
    """Returns the objects and static libraries that the linker's flags name."""
    words = re.sub(r"(?<!\S)(-[Ll])\s+", r"\1", " ".join(sources.ldflags))
    flags = shlex.split(words)
    folders = [Path(flag[2:]) for flag in flags if flag.startswith("-L")]
    archives = [folder / f"lib{flag[2:]}.a" for flag in flags if flag.startswith("-l") for folder in folders]
    return {path for path in (*map(Path, flags), *archives) if path.suffix in (".o", ".a") and path.is_file()}


def before_build(sources: Sources, scratch: Path) -> set[Path]:
    """Returns the headers that the units include, and each place in which a missing one was sought.

    This runs only the preprocessor, and hides the system's headers from it, so it takes milliseconds.
    """
    command = [*toolchain.host_compiler().split(), "-M", "-MG", "-MT", "-", "-nostdinc", "-w", "-x", "c++"]
    command += ["-D__CUDACC__", "-D__CUDA_ARCH__=800", "-DKG_EMULATED", *sources.preprocessor_flags()]
    # With no folder that exists, a missing header would be an error.
    command += [f"-I{folder}" for folder in (*sources.include_paths, scratch / "scan")]
    units = write_files(scratch / "scan", sources.units)
    rules = os.fsdecode(subprocess.run([*command, *units], cwd=scratch, capture_output=True, check=False).stdout)
    words = _MAKE_WORD.findall(rules.replace("\\\n", " "))
    names = [re.sub(r"\\([ #])|\$(\$)", r"\1\2", word) for word in words if word != "-:"]
    places = (folder / name for name in names for folder in sources.include_paths or [scratch])
    return _without_toolchain((Path(os.path.normpath(place)) for place in places), scratch)
