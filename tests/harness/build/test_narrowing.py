import pytest

from harness.build.narrowing import narrowed
from harness.build.sources import inline_units

WHOLE = "#include <torch/extension.h>\n"


def includes(cpp, cuda):
    units = inline_units(cpp, cuda, ["run"], implicit_headers=True, wrap_errors=True)
    found = {name: narrowed(unit) for name, unit in units.items()}
    assert all(found[name].text.count("\n") == unit.count("\n") for name, unit in units.items())
    return ["".join(found[name]) for name in ("main.cpp", "cuda.cu")]


def test_the_kernels_get_tensors_alone_and_the_bindings_no_front_end():
    main, cuda = includes(WHOLE, f"// No py::list is used.\n{WHOLE}int run();")
    assert WHOLE not in main + cuda and "pybind.h" in main and "pybind.h" not in cuda


@pytest.mark.parametrize(
    ("source", "kept"),
    [
        (f"{WHOLE}py::list run();", "pybind.h"),
        (f"{WHOLE}struct Run : torch::autograd::Function<Run> {{}};", WHOLE),
        (f"#define NDEBUG\n{WHOLE}", f"#define NDEBUG\n{WHOLE}"),
    ],
)
def test_what_a_unit_uses_stays(source, kept):
    assert kept in includes("", source)[1]
