import pytest

import harness


def test_source_text_gives_records_with_messages_for_feedback(reference):
    solutions = [f"{reference}\nModelNew = Model", f"{reference}\nModelNew = Model\nx = y", "", "I cannot write that."]
    records = harness.evaluate(reference, solutions, timing=False)
    assert [record.reason for record in records] == ["ok", "import_error", "missing_class", "no_code"]
    assert records[1].message == "on import: NameError at solution_1.py line 20: name 'y' is not defined"


def test_a_reply_a_folder_and_a_mapping_with_what_each_printed(reference, write):
    files = {"model.py": "from parts import Model as ModelNew", "parts.py": f"{reference}\nprint('from parts')"}
    (folder,) = {write(f"mine/{name}", text).parent for name, text in files.items()}
    reply = f"So:\n```python\n{reference}\nprint('x' * 9000, 'the end')\nModelNew = 1 / 0\n```"
    failed, *right = harness.evaluate(reference, [reply, folder, files], baselines="none", timing_seconds=0.01)
    assert failed.reason == "import_error" and failed.output.endswith("the end\n") and len(failed.output) < 9000
    assert [(r.status, r.output, r.eager_ms, r.time_ms > 0) for r in right] == [
        ("correct", "from parts\n", None, True)
    ] * 2


def test_a_kernels_printf_is_in_the_record(reference, device):
    source = """#include <stdio.h>
    __global__ void greet() { printf("thread %d\\n", int(threadIdx.x)); }
    extern "C" void launch() { greet<<<1, 1>>>(); cudaDeviceSynchronize(); }"""
    build = f"load_inline('greet', '', {source!r}, no_implicit_headers=True, is_python_module=False)"
    solution = f"import ctypes\nfrom torch.utils.cpp_extension import load_inline\nctypes.CDLL({build}).launch()\n1 / 0"
    (record,) = harness.evaluate(reference, solution, device=device)
    assert (record.reason, record.output) == ("import_error", "thread 0\n")


@pytest.mark.parametrize(
    ("solution", "options", "words"),
    [
        ("absent.py", {}, "absent.py does not exist"),
        ("", {"case": "a"}, "unknown option 'case'"),
        (None, {}, "but is None"),
        ({"solution.py": 1}, {}, "must map names to text"),
    ],
)
def test_bad_usage_raises(reference, solution, options, words):
    with pytest.raises(harness.UsageError, match=words):
        harness.evaluate(reference, solution, **options)
