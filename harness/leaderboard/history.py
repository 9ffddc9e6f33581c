"""Finds in git the source on which a row was last valid, so that its work can be worked out with today's tools."""

import functools
import io
import subprocess
import zipfile
from pathlib import Path

from harness.leaderboard.ledger import Checkout
from harness.record import Record
from harness.scoring import results


class History:
    def __init__(self, checkout: Checkout, scratch: Path) -> None:
        self._root, self._scratch = checkout.root, scratch
        self._export = functools.cache(self._export_now)
        self._commits = functools.cache(self._commits_now)

    def _git(self, *arguments: str | Path) -> bytes:
        """Returns nothing where there is no git or no repository."""
        try:
            return subprocess.run(["git", *arguments], cwd=self._root, capture_output=True, check=True).stdout
        except (OSError, subprocess.CalledProcessError):
            return b""

    def _commits_now(self, folder: Path) -> list[str]:
        """The last commits that stored or revalidated a problem's rows come after HEAD."""
        return ["HEAD", *self._git("log", "-n8", "--format=%H", "--", folder).decode().split()]

    def _export_now(self, commit: str) -> Checkout | None:
        archive = self._git("archive", "--format=zip", commit, "problems", "solutions", "results")
        if not archive:
            return None
        zipfile.ZipFile(io.BytesIO(archive)).extractall(self._scratch / commit)
        return Checkout(self._scratch / commit)

    def valid_checkout(self, record: Record) -> Checkout | None:
        commits = self._commits(results.path_of(record, Path("results")).parent)
        exported = filter(None, map(self._export, commits))
        return next(
            (old for old in exported if all(map(Path.is_file, old.files(record))) and not old.is_stale(record)), None
        )
