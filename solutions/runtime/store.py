"""Keeps plans and times from one process to the next, as small files in the cache. No fault of it reaches a call."""

import contextlib
import functools
import json
import os
import secrets
from pathlib import Path
from typing import Any

from harness.build.cache import cache_root, digest, file_digest
from harness.build.pruning import note_use
from solutions.runtime.plan import ROOT

MOST_HELD = 16384
HELD: dict[str, Any] = {}  # What this process has read or written, so that an unwritable cache changes nothing in it.


@functools.cache
def release() -> str:
    """Is a digest of the planners and the kernels. An entry is valid only for those that it was made with."""
    files = sorted(path for path in ROOT.rglob("*") if path.suffix in (".py", ".toml", ".cu", ".cuh", ".h", ".cpp"))
    return digest(*map(file_digest, files))


def _path(key: str) -> Path:
    return cache_root() / "choices" / digest(release(), key)


def _load(key: str) -> Any:
    try:
        value, check = json.loads((path := _path(key)).read_bytes())
        note_use(path)
        return value if check == digest(key, value) else None
    except (OSError, ValueError, TypeError, RecursionError):
        return None


def _save(key: str, value: Any) -> None:
    draft = (path := _path(key)).with_suffix(f".{secrets.token_hex(8)}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(json.dumps([value, digest(key, value)]), encoding="utf-8")
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)


def hold(key: str, value: Any) -> Any:
    """Keeps an entry for this process alone."""
    if len(HELD) >= MOST_HELD:
        HELD.clear()
    return HELD.setdefault(key, value)


def read(key: str) -> Any:
    """Returns what was kept, as JSON gives it back, or else None."""
    if (value := HELD.get(key)) is None and (value := _load(key)) is not None:
        return hold(key, value)
    return value


def keep(key: str, value: Any) -> Any:
    """Returns the entry that holds from now on. That is another process's, if one was quicker."""
    if (earlier := read(key)) is not None:
        return earlier
    _save(key, value)
    return hold(key, json.loads(json.dumps(value)))
