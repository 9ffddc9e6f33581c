"""Rewrites the parts of CUDA C++ that are not C++, line for line, so that the host compiler accepts them."""

import functools
import re

# One that is never closed matches as `open`, so that the search for its end is not repeated from inside it.
_COMMENT_OR_STRING = re.compile(
    r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|\'(?:\\.|[^\'\\\n])\'|(?P<open>/\*.*|"(?:\\.|[^"\\\n])*)', re.DOTALL
)
_LAUNCH = re.compile(r"<<\s*<(?P<config>[^;{}]*?(?:\{[^;{}]*\}[^;{}]*?)*)>>\s*>(?P<gap>[\s\\]*)\((?P<none>\s*\))?")
_DYNAMIC_SHARED = re.compile(r"(?:extern\s+__shared__|__shared__\s+extern)\s+([^;\[]*?)(\w+)\s*\[\s*\]([^;]*);")
_PARENTHESES = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_ALIGNMENT = rf"(?:__align__|alignas)\s*({_PARENTHESES})"
_QUALIFIERS = rf"(?:\b(?:static|volatile|__device__|(?:__align__|alignas)\s*{_PARENTHESES})\s+)*"
_STATIC_SHARED = re.compile(rf"({_QUALIFIERS})\b__shared__\b([^;{{}}#]*\[[^;{{}}#]*);")
_KERNEL = re.compile(r"\b__global__\b((?:(?!\b__global__\b)[^;{}])*)\{")
_DIRECTIVE = re.compile(r"^[ \t]*#(?:\\\n|.)*", re.MULTILINE)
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
    return _COMMENT_OR_STRING.sub(lambda found: found["open"] or re.sub(r"[^\n]", " ", found[0]), text)


def without_comments(text: str) -> str:
    """Returns `text` with its comments blanked, and every other character in its place."""
    return _COMMENT_OR_STRING.sub(lambda found: code_only(found[0]) if found[0][0] == "/" else found[0], text)


def _without_directives(code: str) -> str:
    return _DIRECTIVE.sub(lambda found: re.sub(r"[^\n]", " ", found[0]), code)


def kernel_names(text: str) -> set[str]:
    """Returns the names of the kernels that `text` defines outside macros."""
    heads = _KERNEL.findall(_without_directives(code_only(text)))
    names = (re.search(r"\b(\w++)\s*+\(", re.sub(rf"\b__\w+__\s*{_PARENTHESES}", "", head)) for head in heads)
    return {name[1] for name in names if name}


@functools.lru_cache(maxsize=256)  # Many builds share their headers.
def translate(text: str) -> str:
    text = _DYNAMIC_SHARED.sub(_dynamic_shared, _launches(_entries(without_comments(text))))
    text = _static_shared(text)
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return text


def _dynamic_shared(found: re.Match[str]) -> str:
    element, name, inner_extents = re.sub(_ALIGNMENT, "", found[1]), found[2], found[3]
    arguments = ", ".join([f"decltype(+{name})", *re.findall(_ALIGNMENT, found[1])[:1]])
    return f"static {element} (*const& {name}){inner_extents} = kg_emu::dynamic_view<{arguments}>();"


def _static_shared(text: str) -> str:
    """Moves each declaration of shared arrays into a struct in a guarded region, and leaves references to them."""
    for found in reversed(list(_STATIC_SHARED.finditer(_without_directives(code_only(text))))):
        members = re.sub(r"\b(static|__device__)\b", "", found[1] + found[2])
        bare = re.sub(rf"\[[^\]]*\]|(\b__\w+__\s*)?{_PARENTHESES}", " ", members)
        names = re.findall(r"(\w+)\s*(?:,|$)", re.sub(r"<.*>", " ", bare, flags=re.DOTALL))
        if names:
            kind, region = f"kg_type_{names[0]}", f"kg_region_{names[0]}"
            parts = [f"struct {kind} {{ {re.sub(r'alignas', '__align__', members)}; }};"]
            parts += [f"static kg_emu::StaticShared {region}(sizeof({kind}), alignof({kind}));"]
            parts += [f"static auto& {name} = (({kind}*){region}.data)->{name};" for name in names]
            parts += [f"const bool kg_used_{names[0]} = {region}.use();"]
            text = text[: found.start()] + " ".join(parts) + text[found.end() :]
    return text


def _entries(text: str) -> str:
    """Starts the body of each kernel that is defined outside a macro with a call of `kg_emu::enter`."""
    code = _without_directives(code_only(text))
    for found in reversed(list(_KERNEL.finditer(code))):
        head = code[max(code.rfind(mark, 0, found.start()) for mark in ";{}") + 1 : found.end()]
        bounds = re.findall(rf"__launch_bounds__\s*({_PARENTHESES})", head)
        # Where there are several, the preprocessor chooses among them.
        arguments = "".join(f", {' '.join(each[1:-1].split())}" for each in bounds if len(bounds) == 1)
        text = f"{text[: found.end()]}kg_emu::enter(__func__{arguments});{text[found.end() :]}"
    return text


def _launches(text: str) -> str:
    """Turns `kernel<<<config>>>(args)` into a call of `kg_emu::launch`, which evaluates the arguments once."""
    code = code_only(text)
    for found in reversed(list(_LAUNCH.finditer(code))):
        start = _callee_start(code, found.start())
        config = text[found.start("config") : found.end("config")]
        callee = text[start : found.start()]
        applied = "kg_function(" + re.sub(r"\\?\n", " ", callee) + ")"
        name = f"[&](auto kg_function) -> decltype({applied}) {{ return {applied}; }}"
        kernel = f"{name}, [&](auto... kg_args) {{ {callee}(kg_args...); }}"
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
