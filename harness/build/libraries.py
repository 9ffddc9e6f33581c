"""Finds a built library in the cache, if neither it nor any file that it was built from has changed.

Which headers a build reads is known only after it. So the key of its sources and flags leads to lists of headers, and
a list, with what those headers hold now, leads to a library. Where there are no compilers, a library that any have
built will do.
"""

import contextlib
import json
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from harness.build.cache import cache_root, digest, file_digest
from harness.build.pruning import note_use
from harness.build.sources import Sources


class Library(NamedTuple):
    path: Path
    inputs: list[Path]  # The files that it depends on. A file that does not exist would hide one that does.


def index_of(key: str) -> Path:
    """Returns the folder that holds the lists of headers, and the lock, of one key."""
    return cache_root() / "builds" / key


def _library(sources: Sources, key: str, builder: str, names: Sequence[str]) -> Library:
    """Says where the library lies that was built from these headers as they are now."""
    folders = sources.include_paths
    inputs = [place for name in names for place in ([Path(name)] if name[0] == "/" else [f / name for f in folders])]
    # A header outside the folders may have been reached from one of them, and then differs between checkouts.
    origin = folders * any(name[0] == "/" for name in names)
    folder = index_of(digest(key, builder, names, [*map(file_digest, inputs)], origin))
    return Library(folder / f"{sources.name}.so", inputs)


def find(sources: Sources, key: str, builder: str | None) -> Library | None:
    """Returns the library, unless it is missing or damaged. Loading a truncated one would kill the process.

    `builder` is a digest of the compilers.
    """
    for listing in sorted(index_of(key).glob(f"{builder or '*'}-*.json")):
        with contextlib.suppress(OSError, ValueError):
            library = _library(sources, key, listing.name.partition("-")[0], json.loads(listing.read_bytes()))
            if library.path.with_name("digest").read_text() == file_digest(library.path):
                note_use(listing.parent, library.path.parent)
                return library
    return None


def publish(
    sources: Sources, key: str, builder: str, scratch: Path, inputs: Collection[Path], began_ns: int
) -> Library:
    """Moves the library from `scratch` into the cache. It is not found again if an input changed during its build."""

    def name_of(path: Path) -> str:
        return str(next((path.relative_to(f) for f in sources.include_paths if path.is_relative_to(f)), path))

    names = sorted(map(name_of, inputs))
    library = _library(sources, key, builder, names)
    built = scratch / library.path.name
    settled = all(path.is_file() and not began_ns < path.stat().st_ctime_ns <= time.time_ns() for path in inputs)
    (scratch / "digest").write_text(str(file_digest(built) if settled else None))
    (scratch / "names").write_text(json.dumps(names))
    library.path.parent.mkdir(exist_ok=True)
    built.replace(library.path)
    (scratch / "digest").replace(library.path.with_name("digest"))
    (scratch / "names").replace(index_of(key) / f"{builder}-{digest(names)}.json")
    return library
