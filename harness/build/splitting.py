"""Cuts a CUDA unit into a half for the host's compiler and a half for nvcc, which then need not read torch's tensors.

The host's half is the unit with empty kernels, and with each launch written as nvcc would write it. The device's half
is the unit without its host functions. Both keep every directive, type and constant, and every line in its place.
A unit is cut only if all that it declares is understood, and each half means what it meant in the whole.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from harness.build.translate import code_only, kernel_names, without_comments

_PARENTHESES = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
# A possessive repeat of this group would match wrongly before Python 3.11.5.
_HEAD = re.compile(rf"(?>(?:[^(){{}};]|{_PARENTHESES})*)[{{}};]")
_DIRECTIVE = re.compile(r"^[ \t]*#(?:\\\n|.)*", re.MULTILINE)
_DEFINITION = re.compile(r"#\s*define\s+(\w+)((?:\\\n|.)*)")
_LEADING = re.compile(r"(?:\s|#line .*|#\s*include\s*<[^>]*>)*")
_INCLUDE = re.compile(r"#\s*include\b(.*)")
_TORCH_HEADER = r"<(?:torch|ATen|c10)/[\w/]+\.h>"
_ON_DEVICE = re.compile(r"\b__(?:global|device)__\b")
_OPENS_SCOPE = re.compile(r"\s*(namespace\s+[\w:]+|extern)\s*{")
_TEMPLATE = r"\s*(?:template\s*<[^;{}]*?>\s*)?"
_TYPE = re.compile(rf"{_TEMPLATE}(struct|class|union|enum|typedef|using|static_assert)\b")
# Both halves initialise a constant, so that must call nothing which could have an effect.
_CONSTANT = re.compile(r"[^(=]*\bconstexpr\b|\s*((static|inline)\s+)*const\b(?![^;]*\w\s*\()")
_FUNCTION = re.compile(rf"(?:\s*template\s*<[^;{{}}]*?>)?[^=(]*?(\w+)\s*{_PARENTHESES}[^=]*")
_SPACING = r"[\s\\]*"
_LAUNCH = re.compile(rf"((?:\w+::)*\w+{_SPACING}(?:<[^;{{}}]*?>{_SPACING})??)<<<([^;]*?)>>>")
# State that the halves would share, and what would tell a half that it is alone.
_UNSAFE = re.compile(
    r"\b(__constant__|__managed__|__CUDA(?!_ARCH__)\w*|__NVCC\w*|__COUNTER__|__has_include|_Pragma|R\""
    r"|namespace\s*{|using\s+namespace\s+(?!nvcuda|cooperative_groups))|#\s*pragma\s+(?!unroll|once)"
)
# The host's compiler would take these for nothing, where nvcc may object.
_NOT_FOR_THE_HOST = re.compile(r"\b__(?!(host|restrict|inline|forceinline|func|FILE|LINE)__)\w+__\b")
_CONDITION = re.compile(r"#\s*(?:el)?if\w*((?:\\\n|.)*)")
_NEEDS_TORCH = re.compile(r"\b(torch|at|c10|py)\s*::(?!\s*(Half|BFloat16)\b)|<<<")


class Halves(NamedTuple):
    includes: str  # Those that the unit starts with. They go above the host's half.
    device_includes: str  # The same without torch's.
    host: str
    device: str
    kernels: set[str]
    device_words: set[str]  # Every name in the device's half, and in the macros that it uses.


class _Unsplittable(Exception):
    pass


def _blank(text: str) -> str:
    return re.sub(r"[^\n]", " ", text)


def _words(code: str) -> set[str]:
    return set(re.findall(r"\b[A-Za-z_]\w*", code, re.ASCII))


class _Text:
    """Holds a unit that is being edited. Its `code` has no literal and no directive, and the same positions."""

    def __init__(self, text: str) -> None:
        self.whole = code_only(text)
        self.code = _DIRECTIVE.sub(lambda found: _blank(found[0]), self.whole)
        self._directives = {at for found in _DIRECTIVE.finditer(self.whole) for at in range(*found.span())}
        self._characters = list(text)

    def replace(self, start: int, end: int, text: str = "") -> None:
        """Leaves the directives and the line breaks."""
        for at in range(start, end):
            if at not in self._directives and self.code[at] != "\n":
                self._characters[at] = ""
        self._characters[start] = text + self._characters[start]

    def has_directive(self, start: int, end: int) -> bool:
        return not self._directives.isdisjoint(range(start, end))

    def head_end(self, start: int) -> int:
        """Returns the place of the next semicolon or brace outside parentheses."""
        found = _HEAD.match(self.code, start)
        if not found:
            raise _Unsplittable
        return found.end() - 1

    def past(self, start: int) -> int:
        """Returns the end of the block that opens at `start`, or of the one character there if none does."""
        depth = 0
        for found in re.compile("[{};]").finditer(self.code, start):
            if (depth := depth + (found[0] == "{") - (found[0] == "}")) <= 0:
                return found.end()
        raise _Unsplittable

    def __str__(self) -> str:
        return "".join(self._characters)


def _host_functions(text: _Text, macros: set[str]) -> Iterator[tuple[str, int, int]]:
    """Yields the name and the span of each. All else must be a function for the device, a type or a constant."""
    code, start = text.code, 0
    while code[start:].strip():
        start = len(code) - len(code[start:].lstrip())
        end = text.head_end(start)
        head = code[start:end]
        if _OPENS_SCOPE.fullmatch(code, start, end + 1) or not head.strip():
            start = end + 1
            continue
        if text.has_directive(start, end):
            raise _Unsplittable
        function = None if _TYPE.match(head) else _FUNCTION.fullmatch(head)
        if _ON_DEVICE.search(head) or (function and re.match(r"[^(]*\bconstexpr\b", head)):
            end = text.past(end)
        elif function and not _words(head[: function.end(1)]) & macros:
            yield function[1], start, (end := text.past(end))
        elif _TYPE.match(head) or _CONSTANT.match(code, start):
            while code[end] != ";":
                end = text.head_end(text.past(end))
            end += 1
        else:
            raise _Unsplittable
        start = end


def _without_device_code(text: _Text) -> str:
    """Empties the kernels, and deletes the functions that only the device may call."""
    code, done = text.code, 0
    for found in _ON_DEVICE.finditer(code):
        if found.start() < done:
            continue
        start, body = max(code.rfind(mark, 0, found.start()) for mark in ";{}") + 1, text.head_end(found.start())
        head, done = code[start:body], text.past(body)
        words, is_defined = _words(head), code[body] == "{"
        if not re.search(r"\)(\s*(const|noexcept))*\s*$", head) or {"static", "__global__"} <= words:
            raise _Unsplittable
        if "__global__" in words and is_defined:
            # Each instance is kept, as nvcc would keep it. No caller may count on its body, since it gives way to
            # nvcc's own when the two are linked.
            text.replace(*found.span(), "__attribute__((used, weak, noipa))")
            text.replace(body, done, "{ __builtin_trap(); }")
        elif "__host__" in words and not words & {"inline", "__inline__", "__forceinline__"}:
            text.replace(*found.span(), "inline")  # Both halves define it.
        elif not words & {"__host__", "__global__"}:
            text.replace(body, done, "= delete;") if is_defined else text.replace(start, done)
    return str(text)


def _is_an_argument(code: str, at: int) -> bool:
    """Says whether a macro may part its arguments at a comma there. Torch's dispatch macros take any number."""
    callers: list[str] = []
    for found in re.finditer(r"(\w*)\s*\(|\)", code[:at]):
        callers = callers[:-1] if found[0] == ")" else [*callers, found[1]]
    return any(name and not name.startswith("AT_DISPATCH_") for name in callers[-1:])


def _with_plain_launches(text: str, kernels: set[str]) -> str:
    """Only nvcc knows a kernel from a function, so a kernel may only be declared, launched or given attributes."""
    code = code_only(text)
    launches = [found for found in _LAUNCH.finditer(code) if re.match(r"(?:\w+::)*(\w+)", found[1])[1] in kernels]  # type: ignore[index]
    allowed = r"(__global__|__attribute__\(\(used, weak)[^;{}]*|cudaFuncSetAttribute\s*\([^;,]*"
    if _words(re.sub(allowed, " ", _LAUNCH.sub(r" \2 ", code))) & kernels:
        raise _Unsplittable
    for found in reversed(launches):
        if _is_an_argument(code, found.start()):
            raise _Unsplittable
        callee, settings = (text[slice(*found.span(group))] for group in (1, 2))
        call = f"(__cudaPushCallConfiguration({settings})) ? (void)0 : {callee}"
        text = text[: found.start()] + call + text[found.end() :]
    return text


def _used_code(text: _Text) -> str:
    """Returns the code and its conditions, with the bodies of the macros that they use, directly or not."""
    used = "\n".join([text.code, *_CONDITION.findall(text.whole)])
    unused = _DEFINITION.findall(text.whole)
    while reached := [each for each in unused if each[0] in _words(used)]:
        used += "".join(f"\n{body}" for _, body in reached)
        unused = [each for each in unused if each not in reached]
    return used


def _halves(unit: str) -> Halves:
    includes = _LEADING.match(unit)[0]  # type: ignore[index]
    body = unit[len(includes) :]
    device, kernels = _Text(body), kernel_names(body)
    macros = {name for name, _ in _DEFINITION.findall(device.whole)}
    if (
        not kernels
        or _UNSAFE.search(device.whole)
        or _INCLUDE.search(device.whole)
        or not all(re.fullmatch(rf"\s*(<\w+(\.h)?>|{_TORCH_HEADER})\s*", each) for each in _INCLUDE.findall(includes))
        or any(_NOT_FOR_THE_HOST.search(body) for _, body in _DEFINITION.findall(device.whole))
        or _words(" ".join(_CONDITION.findall(device.whole))) - {*macros, "defined", "__CUDA_ARCH__"}
    ):
        raise _Unsplittable
    functions = list(_host_functions(device, macros))
    for _, start, end in functions:
        if _NOT_FOR_THE_HOST.search(device.whole, start, end):
            raise _Unsplittable
        device.replace(start, end)
    used = _used_code(_Text(str(device)))
    if _NEEDS_TORCH.search(used) or _words(used) & {name for name, _, _ in functions}:
        raise _Unsplittable
    host = _with_plain_launches(_without_device_code(_Text(body)), kernels)
    own = re.sub(rf"#\s*include\s*{_TORCH_HEADER}", "", includes)
    return Halves(includes, own, host, str(device), kernels, _words(used))


def split(unit: str) -> Halves | None:
    """Returns None if the unit must stay whole."""
    try:
        return _halves(without_comments(unit))
    except _Unsplittable:
        return None
