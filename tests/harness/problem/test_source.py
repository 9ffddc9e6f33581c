import pytest

from harness import evaluate
from harness.problem.source import used_files
from harness.process.scratch import folder_in


@pytest.mark.parametrize("name", ["code", "random", "tqdm"])
def test_a_helper_with_the_name_of_another_module_is_found_by_the_solution_alone(write, reference, name):
    write(f"run/{name}.py", "def apply(layer, x):\n    return layer(x)")
    write("run/middle.py", f"from {name} import apply")
    entry = f"""
    import sys, middle, {name}
    assert middle.apply is {name}.apply and not hasattr(sys.modules.get("{name}"), "apply")

    class ModelNew(Model):
        def forward(self, x):
            return {name}.apply(self.conv, x) * 2
    """
    (record,) = evaluate(write("p.py", reference), write("run/entry.py", reference, entry), timing=False)
    assert record.reason == "mismatch", record.message


def test_a_neighbouring_solution_does_not_hide_a_standard_module(write, reference):
    write("run/copy.py", "class ModelNew: pass")
    entry = write("run/entry.py", reference, "import copy\nModelNew = copy.copy(Model)")
    assert evaluate(write("p.py", reference), entry, timing=False)[0].status == "correct"


@pytest.mark.parametrize(
    "line", ["import solutions.alias", "from solutions.alias import f", "from solutions.a.b import f"]
)
def test_a_module_of_the_library_that_has_no_file_counts_as_the_package(write, tmp_path, line):
    package, entry = write("solutions/__init__.py", ""), write("problem/solution.py", line)
    assert set(used_files(entry, tmp_path / "solutions")) == {entry, package}


def test_a_module_of_the_library_that_has_a_file_does_not(write, tmp_path):
    write("solutions/__init__.py", "")
    module, entry = write("solutions/real.py", ""), write("problem/solution.py", "from solutions.real import f")
    assert set(used_files(entry, tmp_path / "solutions")) == {entry, module}


def test_naming_a_users_file_does_not_get_it_hashed_shipped_or_shown(write, tmp_path):
    secret, header, own = write("home/keys.toml", "key = 1"), write("home/a.h", ""), write("run/rates.toml", "")
    code = f"names = {[str(secret), '../home/keys.toml', 'rates.toml', str(header)]}"
    assert set(used_files(entry := write("run/solution.py", code))) == {entry, own, header}
    with folder_in(tmp_path) as scratch:
        (text := scratch / "solution.py").write_text(code + "\nmore = '../home/a.h'")
        assert set(used_files(text)) == {text}
