"""Adds our kernels and their manifest to AOTInductor's package, which is a ZIP file, and takes them out again."""

import contextlib
import json
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

FORMAT = 1
MANIFEST, LIBRARIES, INDUCTORS = "extra/kernelgauge.json", "data/kernelgauge", "data/aotinductor/model"
IN_MEMORY = "/dev/shm"  # It can be written where the disk cannot, but nothing in it may be executable.


def add(package: Path, manifest: Mapping[str, Any], libraries: Mapping[str, str]) -> None:
    """`libraries` has the path of each by its name."""
    with zipfile.ZipFile(package, "a") as archive:
        root = PurePosixPath(archive.namelist()[0]).parts[0]
        archive.writestr(f"{root}/{MANIFEST}", json.dumps({"format": FORMAT, **manifest}))
        for name, path in libraries.items():
            archive.write(path, f"{root}/{LIBRARIES}/{name}.so")


class Archive:
    def __init__(self, file: zipfile.ZipFile) -> None:
        self._file, self._names = file, {name.partition("/")[2]: name for name in file.namelist()}

    def manifest(self) -> dict[str, Any]:
        if MANIFEST not in self._names:
            raise ValueError(f"{self._file.filename} was not written by kernelgauge.export")
        found = json.loads(self._file.read(self._names[MANIFEST]))
        if found["format"] > FORMAT:
            raise ValueError(f"{self._file.filename} has format {found['format']}: upgrade kernelgauge to load it")
        return found

    @contextlib.contextmanager
    def _placed(self, *members: str) -> Iterator[Path]:
        """Copies the members to files in memory, with links to them side by side. Yields the first one's link."""
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=IN_MEMORY)))
            for member in members:
                memory = stack.enter_context(os.fdopen(os.memfd_create("kernelgauge"), "wb"))
                shutil.copyfileobj(stack.enter_context(self._file.open(self._names[member])), memory, 1 << 22)
                memory.flush()
                (folder / Path(member).name).symlink_to(f"/proc/self/fd/{memory.fileno()}")
            yield folder / Path(members[0]).name

    def library(self, name: str) -> contextlib.AbstractContextManager[Path]:
        return self._placed(f"{LIBRARIES}/{name}.so")

    def compiled_model(self) -> contextlib.AbstractContextManager[Path]:
        """Beside Inductor's library lies the list of its calls to other operators, if it makes any."""
        (library,) = (name for name in self._names if name.startswith(INDUCTORS) and name.endswith(".so"))
        calls = f"{library.removesuffix('.so')}.json"
        return self._placed(library, *[calls] * (calls in self._names))


@contextlib.contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Archive]:
    """Each member's checksum is tested as it is read."""
    try:
        with zipfile.ZipFile(path) as file:
            yield Archive(file)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{path} is cut short, damaged or no exported model ({error}): copy it again") from None
