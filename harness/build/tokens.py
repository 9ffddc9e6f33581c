"""Tells whether two texts of C++ or CUDA differ in more than their comments and spacing."""

import functools
import re

from harness.build.cache import digest
from harness.build.translate import without_comments

_TOKEN = re.compile(r'"(?:\\.|[^"\\\n])*"|[\w.]+|[-+*/%&|^<>=!:#]+|\S')
_NAMES_A_FILE = re.compile(r'\s*#\s*(line\b|include\s*")')


@functools.lru_cache(maxsize=1024)
def token_digest(text: str, file_names: bool = False) -> str:
    """Only a directive cares about spaces and the end of its line. `file_names` counts those of local includes."""
    lines = without_comments(text.replace("\\\n", "")).split("\n")
    kept = (line for line in lines if file_names or not _NAMES_A_FILE.match(line))
    found = ([line.split()] if line.lstrip().startswith("#") else _TOKEN.findall(line) for line in kept)
    return digest([token for tokens in found for token in tokens])
