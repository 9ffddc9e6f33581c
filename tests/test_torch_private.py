"""The library keeps torch's private names in three modules. These tests read them as text, so none need import."""

import ast
import pkgutil
import re
from pathlib import Path

import pytest
import torch

from harness.problem.locate import ROOT

MODULES = [ROOT / "solutions" / "runtime" / f"{name}_private.py" for name in ("dynamo", "inductor", "torch")]


def private_names(path):
    """Lists the dotted names under `torch` or `nn` that have a private part."""
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    names = {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)}
    names |= {f"{n.module}.{alias.name}" for n in nodes if isinstance(n, ast.ImportFrom) for alias in n.names}
    names |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return sorted(name for name in names if re.fullmatch(r"(torch|nn)[\w.]*\._[^_][\w.]*", name))


@pytest.mark.parametrize(("file", "name"), [(path.name, name) for path in MODULES for name in private_names(path)])
def test_torch_still_has_it(file, name):
    if "._cuda_" in name and not torch.version.cuda:  # A build without CUDA only declares these.
        declared = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()
        assert f"def {name.rpartition('.')[2]}(" in declared, f"torch {torch.__version__} no longer declares {name}"
        return
    try:
        pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        pytest.fail(f"torch {torch.__version__} has dropped {name}: replace it in {file}", pytrace=False)


def test_no_other_module_of_the_library_uses_one():
    found = {path: private_names(path) for path in ROOT.glob("solutions/**/*.py")}
    assert sorted(path for path, names in found.items() if names) == MODULES
