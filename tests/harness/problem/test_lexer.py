import ast

import pytest

from harness.problem import lexer
from harness.problem.kernels import gpu_code
from harness.problem.source import MAX_SOURCE_BYTES, used_files

SOURCE = r'''
"""import hidden"""
import a.b as c, d  # import hidden
from e.f import (
    g as h,  # A comment, with a comma.
    i,
)
try: import j; from .k import *
except ImportError: from . import l
from m \
    import n
x = ("joined"  # across
     'lines'), r"raw\n", "line\n\"", b"bytes", f"{{one}}{read('inner.cu')}two"
'statement'
f(
    "argument"
)
'''


def test_imports_and_strings_are_those_that_python_sees():
    nodes = [node for node in ast.walk(ast.parse(SOURCE)) if isinstance(node, ast.Import | ast.ImportFrom)]
    seen = {(None if isinstance(n, ast.Import) else n.module or "", alias.name) for n in nodes for alias in n.names}
    for text in (SOURCE, SOURCE.replace("\n", "\r")):
        assert set(lexer.imports(text)) == seen
        assert set(lexer.strings(text)) == {"joinedlines", "raw\\n", 'line\n"', "{one}", "inner.cu", "two", "argument"}


def test_a_name_too_long_for_a_file_names_none(write):
    entry, helper = write("entry.py", f"import {'a' * 300}, helper"), write("helper.py", "")
    assert set(used_files(entry)) == {entry, helper}


@pytest.mark.parametrize("piece", ["__global__ ", "<<<", "{x}"])
def test_source_that_loops_is_searched_for_kernels(write, piece):
    """It is nearly as long as a source may be. A pattern that took quadratic time would need many minutes for it."""
    loop = f"x = '{piece * ((MAX_SOURCE_BYTES - 100) // len(piece))}'"
    assert gpu_code(write("entry.py", loop, "x = '__global__ void copy() {}'")).kernels == {"copy"}
