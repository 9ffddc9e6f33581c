"""Rewrites the parts of CUDA C++ that are not C++, line for line, so that the host compiler accepts them."""

import re

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|\'(?:\\.|[^\'\\\n])\'', re.DOTALL)
_LAUNCH = re.compile(r"<<\s*<(?P<config>[^;{}]*?(?:\{[^;{}]*\}[^;{}]*?)*)>>\s*>(?P<gap>[\s\\]*)\((?P<none>\s*\))?")
_DYNAMIC_SHARED = re.compile(r"(?:extern\s+__shared__|__shared__\s+extern)\s+([^;\[]*?)(\w+)\s*\[\s*\]([^;]*);")
_ALIGNMENT = r"(?:__align__|alignas)\s*\((?:[^()]|\([^()]*\))*\)"
_REWRITES = [
    (r"\b(?:asm|__asm__)\b\s*(?:volatile|__volatile__)?\s*\(", "KG_INLINE_PTX("),
    (r"\bstatic\s+__shared__\b|\b__shared__\s+static\b", "__shared__"),
    (r"\b__shared__\s+alignas\b", "__shared__ __align__"),
    (r"\binline\s+((?:__\w+__\s+)*__forceinline__)", r"\1"),
    (r"\b__noinline__\b", ""),  # The standard library uses this name, so it cannot be a macro.
    (r"\b__CUDA_ARCH__\b", "KG_CUDA_ARCH"),  # PyTorch's headers must not see these two.
    (r"\b__CUDACC__\b", "KG_EMULATED"),
    (r"\bis_cuda\s*\(\s*\)", "is_cpu()"),
    (r"\bkCUDA\b", "kCPU"),
    (r"\bDeviceType::CUDA\b", "DeviceType::CPU"),
    (r"\.cuda\(\)", ".cpu()"),
    (r"(TORCH_LIBRARY_IMPL\s*\(\s*\w+\s*,\s*)CUDA\b", r"\1CPU"),
]


def code_only(text: str) -> str:
    """Returns `text` with its comments and literals blanked, and every other character in its place."""
    return _COMMENT_OR_STRING.sub(lambda found: re.sub(r"[^\n]", " ", found[0]), text)


def without_comments(text: str) -> str:
    """Returns `text` with its comments blanked, and every other character in its place."""
    return _COMMENT_OR_STRING.sub(lambda found: code_only(found[0]) if found[0][0] == "/" else found[0], text)


def translate(text: str) -> str:
    text = _DYNAMIC_SHARED.sub(_dynamic_shared, _launches(without_comments(text)))
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return text


def _dynamic_shared(found: re.Match[str]) -> str:
    element, name, inner_extents = re.sub(_ALIGNMENT, "", found[1]), found[2], found[3]
    return f"static {element} (*const {name}){inner_extents} = (decltype(+{name}))kg_emu::dynamic_shared;"


def _launches(text: str) -> str:
    """Turns `kernel<<<config>>>(args)` into a call of `kg_emu::launch`, which evaluates the arguments once."""
    code = code_only(text)
    for found in reversed(list(_LAUNCH.finditer(code))):
        start = _callee_start(code, found.start())
        config = text[found.start("config") : found.end("config")]
        kernel = f"[&](auto... kg_args) {{ {text[start : found.start()]}(kg_args...); }}"
        rest = text[found.end() :]
        arguments, semicolon, rest = rest.partition(";")
        arguments = re.sub(r"\bNULL\b", "nullptr", arguments)
        call = f"kg_emu::launch(kg_emu::Config({config}), {kernel}{found['gap']}{found['none'] or ', '}"
        text = text[:start] + call + arguments + semicolon + rest
    return text


def _callee_start(code: str, end: int) -> int:
    """Finds the start of the qualified name or the parenthesised expression that ends at `end`."""
    at = end
    while True:
        at = len(code[:at].rstrip(" \t\r\n\\"))
        if at and (closer := code[at - 1]) in ">)]":
            opener, depth = {">": "<", ")": "(", "]": "["}[closer], 0
            while at:
                at -= 1
                depth += (code[at] == closer) - (code[at] == opener)
                if depth == 0:
                    break
            if closer == ")":
                return at
            continue
        while at and (code[at - 1].isalnum() or code[at - 1] in "_#"):
            at -= 1
        if not code[:at].endswith("::"):
            return at
        at -= 2
        if not (at and (code[at - 1].isalnum() or code[at - 1] in "_>")):
            return at
