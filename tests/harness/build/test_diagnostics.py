import re
import runpy

import pytest

from harness import evaluate
from harness.build import BuildError, ToolchainError, toolchain
from harness.build.diagnostics import located
from harness.build.errors import compiler_lines
from harness.build.hints import with_hints
from harness.build.sources import inline_units

SCRIPT = '''
from harness.build import load_inline
N = 3
OTHER = """
int first() {
  return missing + 3;
}
"""
SOURCE = f"""
int second() {{
  int unused = 0;
  return missing + {N};
}}
"""
load_inline("one", ["// A first source.", SOURCE], no_implicit_headers=True, is_python_module=False)
'''
BINDS = '''
CUDA = """
torch::Tensor twice(torch::Tensor x,
                    int times) {
  AT_DISPATCH_FLOATING_TYPES(x.type(), "twice", [&] {});
}
"""
'''


def test_an_error_names_and_quotes_the_line_of_the_python_file(write):
    with pytest.raises(BuildError) as error:
        runpy.run_path(str(write("script.py", SCRIPT)))
    head, *rest = str(error.value).splitlines()
    assert re.match(r"script.py:12: error: .missing. was not declared", head)
    assert rest == ["   12 |   return missing + {N};"]


def test_an_error_in_cuda_names_the_file_that_the_solution_read(reference, device):
    try:
        toolchain.find_toolkit()
    except ToolchainError:
        pytest.skip("needs nvcc")
    build = """
import pathlib
from torch.utils.cpp_extension import load_inline
source = (pathlib.Path(__file__).parent / "kernel.cu").read_text()
load_inline("one", "", ["// A first source.", source], no_implicit_headers=True, is_python_module=False)
"""
    files = {"solution.py": build, "kernel.cu": "\n__global__ void put(int* y) {\n  *y = missing;\n}\n"}
    (record,) = evaluate(reference, files, device=device)
    expected = ['kernel.cu:3: error: identifier "missing" is undefined', "    3 |   *y = missing;"]
    assert (record.reason, record.message.splitlines()[:2]) == ("compile_error", expected)


def test_an_error_in_the_bindings_names_the_call_and_gives_the_declaration():
    units = inline_units("", BINDS.split('"""')[1], ["twice"], implicit_headers=True, wrap_errors=True)
    log = "main.cpp:3:46: error: 'twice' was not declared in this scope\n    3 |\n      |      ^"
    head, quote, hint = with_hints(located(log, units, []), units).splitlines()
    assert head.startswith("test_diagnostics.py:") and "located(log, units, [])" in quote
    assert "add `torch::Tensor twice(torch::Tensor x, int times);`" in hint


@pytest.mark.parametrize(
    ("log", "words"),
    [
        ('error: no suitable conversion function from "const at::DeprecatedTypeProperties" to', "scalar_type()"),
        ('error: namespace "at::cuda" has no member "getCurrentCUDAStream"', "CUDAContext.h"),
        ("multiple definition of `PyInit_twice'", "defined twice"),
        ("twice.so: undefined symbol: _Z5twiceRKN2at6TensorE", "twice is declared but not defined"),
        ("twice.so: undefined symbol: cublasSgemm_v2", "extra_ldflags"),
        ('error: no suitable conversion function from "const __half" to "float" exists', "__half2float"),
        ("error: '__global__' does not name a type", "belong in `cuda_sources`"),
    ],
)
def test_a_common_cause_gets_one_hint(log, words):
    (hint,) = with_hints(log, {}).splitlines()[1:]
    assert words in hint


def test_a_chain_of_includes_crowds_out_no_error():
    errors = ["main.cpp:3:1: error: one", "main.cpp:4:1: error: two"]
    chain = ["In file included from /a b/c.h:1,", *["                 from /d.h:5,"] * 40, "     from main.cpp:1:"]
    assert compiler_lines("\n".join([errors[0], *chain, errors[1]])).splitlines() == errors
