"""Finds the numbers in source code that may be sizes: a reference's, to replace, and a solution's, to respect."""

import ast
import collections
import contextlib
import operator
import re
import symtable
from collections.abc import Iterator, Mapping
from pathlib import Path

from harness.build.translate import without_comments
from harness.problem.source import used_files

_DRAWS = ("get_inputs", "get_init_inputs")
_OPERATORS = {ast.Mult: operator.mul, ast.Pow: operator.pow, ast.LShift: operator.lshift}
_MOST_BITS = 40
_NUMBER = re.compile(
    r"(?P<shift>(?<![<>])(?:<<|>>)\s*)?(?<![\w.])(?P<value>0x[\da-f]{1,10}\b|\d{1,13}(?:\.0*)?(?![\d.]))"
)


def _value(node: ast.AST) -> int | None:
    """Reads a whole number, which may be written as `2048 * 2` or `2**14`."""
    if isinstance(node, ast.Constant):
        return node.value if type(node.value) is int else None
    if not isinstance(node, ast.BinOp) or type(node.op) not in _OPERATORS:
        return None
    left, right = _value(node.left), _value(node.right)
    if left is None or right is None or (right > _MOST_BITS and not isinstance(node.op, ast.Mult)):
        return None
    value = _OPERATORS[type(node.op)](left, right)
    return value if value.bit_length() <= _MOST_BITS else None


class _Replacer(ast.NodeTransformer):
    def __init__(self, replacements: Mapping[int, int]) -> None:
        self._replacements, self.found = replacements, set[int]()

    def visit(self, node: ast.AST) -> ast.AST:
        if (value := _value(node)) is None:
            return self.generic_visit(node)
        self.found.add(value)
        return ast.copy_location(ast.Constant(self._replacements.get(value, value)), node)


def _is_draw(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.FunctionDef) and statement.name in _DRAWS


def resized(source: bytes, replacements: Mapping[int, int]) -> tuple[ast.Module, set[int]]:
    """Replaces numbers in a reference's assignments and in its two draws. Returns all that it found there too."""
    tree, replacer = ast.parse(source), _Replacer(replacements)
    for statement in tree.body:
        if isinstance(statement, ast.Assign | ast.AnnAssign) or _is_draw(statement):
            replacer.visit(statement)
    return tree, replacer.found


def _globals_read(statement: ast.stmt) -> set[str]:
    """A parameter may have the name of a size, and is not one. The attribute of a global may be, as `reference.N`."""
    names, scopes = set[str](), [symtable.symtable(ast.unparse(statement), "", "exec")]
    for scope in scopes:
        names |= {each.get_name() for each in scope.get_symbols() if each.is_global() and each.is_referenced()}
        scopes += scope.get_children()
    attributes = (node for node in ast.walk(statement) if isinstance(node, ast.Attribute))
    return names | {node.attr for node in attributes if isinstance(node.value, ast.Name) and node.value.id in names}


def _optional_names(statement: ast.stmt) -> set[str]:
    """Names what a statement defines, if it matters only where that is read."""
    if isinstance(statement, ast.FunctionDef) and _is_draw(statement):
        return {statement.name}
    stored = (node for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    return {node.id for node in stored} if isinstance(statement, ast.Assign | ast.AnnAssign) else set()


def _in_use(statements: list[ast.stmt]) -> list[ast.stmt]:
    """Leaves out what a solution has only copied from its problem: the draws, and assignments that nothing reads."""
    used, definitions = list[ast.stmt](), collections.defaultdict[str, list[ast.stmt]](list)
    for statement in (each for each in statements if not _is_main(each)):
        for name in (names := _optional_names(statement)):
            definitions[name].append(statement)
        used += [] if names else [statement]
    used += definitions.pop("ModelNew", [])
    seen = set[ast.stmt]()
    for statement in used:
        if statement not in seen:
            seen.add(statement)
            used += [each for name in _globals_read(statement) for each in definitions.pop(name, [])]
    return list(seen)


def _is_main(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"


def _in_text(text: str) -> Iterator[int]:
    for found in _NUMBER.finditer(without_comments(text).replace("warpSize", "32").lower()):
        value = int(found["value"], 16) if "x" in found["value"] else int(found["value"].partition(".")[0])
        yield 1 << value if found["shift"] and value <= _MOST_BITS else value


def _in_code(statement: ast.stmt) -> Iterator[int]:
    docstrings = {node.value for node in ast.walk(statement) if isinstance(node, ast.Expr)}
    for node in ast.walk(statement):
        if (value := _value(node)) is not None:
            yield value
        elif isinstance(node, ast.Constant) and isinstance(node.value, str | float) and node not in docstrings:
            yield from _in_text(str(node.value))


def numbers_in(*paths: Path) -> set[int]:
    """Lists the whole numbers over 1 in the code of these files, CUDA included. A mask such as 255 also gives 256."""
    statements, found = list[ast.stmt](), set[int]()
    for file, data in {file: data for path in paths for file, data in used_files(path, library=None).items()}.items():
        if file.suffix == ".py" or file in map(Path.resolve, paths):
            with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
                statements += ast.parse(data).body
        else:
            found.update(_in_text(data.decode(errors="replace")))
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        found.update(number for statement in _in_use(statements) for number in _in_code(statement))
    found |= {number + 1 for number in found if number > 7 and not number & (number + 1)}
    return found - {0, 1}
