"""An exported model is one file, which runs our kernels where nothing can be built."""

import contextlib
import copy
import json
import unittest.mock
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.export import Dim

import kernelgauge
from solutions.geometry import Refused
from solutions.graph import compiling
from solutions.graph.exporting import archive, program
from solutions.graph.exporting.encoding import decoded, encoded
from solutions.graph.exporting.inputs import Input, Open
from solutions.ops import fused
from solutions.replay import native
from solutions.runtime import inductor_private
from tests.solutions.serving import serve
from tests.solutions.test_chains import Block


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16)
        self.second, self.head = nn.Conv2d(32, 16, 3, padding=1), nn.Linear(16, 4)
        self.bare = nn.Conv2d(16, 16, 1, bias=False)  # Its chain has no operands.

    def forward(self, x, gain):
        y = self.norm(self.first(x)).relu()
        y = self.second(torch.cat([y, self.bare(y).tanh()], 1)) * gain
        return {"classes": self.head(y.mean((2, 3))), "map": y}


def given(device, batch=3):
    x = torch.randn(batch, 16, 6, 8, device=device).to(memory_format=torch.channels_last)
    return {"x": x, "gain": torch.rand(batch, 1, 1, 1, device=device)}


SHAPES = {"x": {0: (BATCH := Dim("batch", min=1, max=5))}, "gain": {0: BATCH}}
SERVED = """
calls, results = torch.load(sys.argv[2])
sys.addaudithook(lambda event, _: event.startswith(("pickle.", "subprocess.")) and sys.exit(event))
warnings.filterwarnings("error", ".*kernelgauge")
model = kernelgauge.load(sys.argv[1])
torch.testing.assert_close([model(**each) for each in calls], results, rtol=0, atol=0)
print("torch._dynamo" in sys.modules)
"""


def changed(path, to, change):
    """Copies a file, with another manifest."""
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(to, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            new.writestr(name, json.dumps(change(json.loads(data))) if name.endswith(archive.MANIFEST) else data)
    return to


def assert_refuses_other_files(path, folder):
    def target(**parts):
        return lambda manifest: manifest | {"target": manifest["target"] | parts}

    for change, message in [
        (lambda manifest: manifest | {"format": archive.FORMAT + 1}, "upgrade kernelgauge"),
        (target(torch="2.1.0"), r"needs torch 2\.1\.0.*install that"),
        (lambda m: target(machine=[m["target"]["machine"][0], 7, 5, 40, 0])(m), "sm_75.*export it again"),
        (target(cpu="other"), "CPU with other.*export it again"),
    ]:
        with pytest.raises(ValueError, match=message):
            kernelgauge.load(changed(path, folder / "changed.pt2", change))
    data = path.read_bytes()
    with zipfile.ZipFile(path) as whole:
        place = max(whole.infolist(), key=lambda each: each.file_size * each.filename.endswith(".so")).header_offset
    for damaged in b"", data[: len(data) // 2], data[:-1], data[: place + 5000] + b"damage" + data[place + 5006 :]:
        (folder / "damaged.pt2").write_bytes(damaged)
        with pytest.raises(ValueError, match="copy it again"):
            kernelgauge.load(folder / "damaged.pt2")


def assert_serves_threads_and_graphs(loaded, calls, results):
    def call(inputs):
        with torch.cuda.stream(stream := torch.cuda.Stream() if loaded.device.type == "cuda" else None):
            found = loaded(**inputs)
        return (stream and stream.synchronize()) or found

    assert all(each["map"].isfinite().all() for each in results)
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(call, calls * 2)), results * 2, rtol=0, atol=0)
    if loaded.device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = loaded(**calls[0])
        graph.replay()
        torch.testing.assert_close(captured, results[0], rtol=0, atol=0)


def test_one_file_serves_every_size_in_its_range(device, fusing, tmp_path, monkeypatch):
    """One export serves all of this, since AOTInductor takes long to build on a CPU."""
    monkeypatch.setattr(compiling, "COMPILED", ("cuda", "cpu"))
    model, path = Net().eval().to(device, memory_format=torch.channels_last), tmp_path / "model.pt2"
    calls = [given(device, batch) for batch in (3, 1, 2, 4, 5)]
    kernelgauge.export(model, calls[0], path, dynamic_shapes=SHAPES)
    assert list(tmp_path.iterdir()) == [path]
    stored = [each.block for each in fused.BLOCKS.values()]
    assert [repr(decoded(json.loads(json.dumps(encoded(each))))) for each in stored] == [*map(repr, stored)]

    results = [(loaded := kernelgauge.load(path))(**each) for each in calls]
    torch.testing.assert_close(results, [model(**each) for each in calls], rtol=0, atol=5e-3)
    torch.testing.assert_close(loaded(gain=calls[0]["gain"], x=calls[0]["x"].contiguous()), results[0], rtol=0, atol=0)
    assert torch.equal(kernelgauge.fuse(copy.deepcopy(model))(**calls[0])["map"], results[0]["map"])
    assert_serves_threads_and_graphs(loaded, calls, results)
    with pytest.raises(ValueError, match="dimension 0 of x is 6, but was exported for 1 to 5"):
        loaded(**given(device, 6))
    with pytest.raises(TypeError, match="takes x, gain"):
        loaded(*calls[0].values())

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError, match="no room"):
        patch.setattr(fused, "_call", unittest.mock.Mock(side_effect=torch.OutOfMemoryError("no room")))
        loaded(**calls[0])

    torch.save((calls, results), tmp_path / "calls.pt")
    assert serve(SERVED, path, tmp_path / "calls.pt", cache="/nowhere") == "False\n"
    later = changed(
        path, tmp_path / "later.pt2", lambda m: m | {"kernels": [], "target": m["target"] | {"release": ""}}
    )
    code = SERVED.replace('"error"', '"always"').replace("atol=0", "atol=5e-3").replace(', "subprocess."', ",")
    serve(code, later, tmp_path / "calls.pt", cache="/nowhere")
    assert_refuses_other_files(path, tmp_path)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.zeros(3, 9), "dimension 0 of x is 3, but was exported for 4 to 8 in steps of 2"),
        (torch.zeros(4, 8), "dimension 1 of x is 8, but was exported as 9"),
        (torch.zeros(6, 9), "to follow dimension 0 of y"),
        (torch.zeros(4, 9).half(), "must be torch.float32 on cpu with 2 dimensions"),
    ],
)
def test_an_input_that_was_not_exported_is_named(x, message):
    wanted = Input("x", "torch.float32", "cpu", [Open("s", 2, 0, 2, 4), 9], [0, 1])
    with pytest.raises(ValueError, match=message):
        wanted.fitted(x, torch.device("cpu"), {"s": (2, "dimension 0 of y")})


def test_a_failed_export_says_why_and_leaves_an_older_file_whole(device, fusing, tmp_path, monkeypatch):
    def fail(program, path, *_, **__):
        with open(path, "w") as half:
            half.write("half")
        raise OSError("no room")

    (path := tmp_path / "model.pt2").write_text("older")
    model, inputs = Net().eval().to(device, memory_format=torch.channels_last), given(device)
    monkeypatch.setattr(inductor_private, "package_with_inductor", fail)
    with pytest.raises(OSError, match="no room"):
        kernelgauge.export(model, inputs, path)
    with pytest.raises(ValueError, match="give its Dim a max"):
        kernelgauge.export(nn.Tanh(), inputs["x"], path, [{0: Dim.DYNAMIC}])  # cuDNN's limits would bound a layer's.
    with pytest.raises(TypeError, match="only tensors, but has float"):
        kernelgauge.export(model, (inputs["x"], 2.0), path)
    with pytest.raises(ValueError, match="writes to its input"):
        kernelgauge.export(nn.ReLU(inplace=True), inputs["x"], path)
    assert path.read_text() == "older" and list(tmp_path.iterdir()) == [path]


class Halving(nn.Module):
    def __init__(self, rounded):
        super().__init__()
        self.rounded = rounded

    def forward(self, x):
        return (y := x[..., ::8].exp())[..., : self.rounded(y.shape[2] / 2)]


def test_a_trace_that_holds_for_only_a_part_of_a_range_is_refused(tmp_path):
    x, shapes = torch.randn(2, 3, 32), [{2: 4 * Dim("length", min=8, max=16)}]
    with pytest.raises(ValueError, match="does not hold for all values of dimension 2 of x"):
        kernelgauge.export(Halving(int), x, tmp_path / "model.pt2", shapes)
    for rounded, own in (torch.sym_int, shapes), (int, [{2: 4 * Dim("length", min=8, max=10)}]):
        traced, conditions = program.traced(Halving(rounded), (x,), {}, own, fuses=False)
        program.require_whole_ranges(traced, conditions, list(program.inputs_of(traced, [x])))


class Branching(nn.Module):
    def forward(self, x):
        return x + 1 if x.numel() == 21 * 21 else x - 1


def test_a_call_on_a_rare_size_for_which_the_trace_fails_is_refused(tmp_path):
    """The sample that `export` takes of these ranges lacks the one size that takes the other branch."""
    shapes = [{0: Dim("height", min=8, max=32), 1: Dim("width", min=8, max=32)}]
    kernelgauge.export(Branching(), torch.zeros(10, 12), path := tmp_path / "model.pt2", shapes)
    model = kernelgauge.load(path)
    assert torch.equal(model(torch.zeros(21, 20)), torch.full((21, 20), -1.0))
    with pytest.raises(ValueError, match="does not hold for all values of dimension 0 of x and dimension 1 of x"):
        model(torch.zeros(21, 21))


@pytest.mark.parametrize(
    ("function", "differs"),
    [
        (lambda x: x + 1 if x.shape[0] == 1 else x - 1, True),
        (lambda x: x + 1 if x.shape[0] > 1 else x - 1, True),
        (lambda x: x + 1 if x.shape[0] - 1 else x - 1, True),
        (lambda x: x * (1 // x.shape[0]), True),
        (lambda x: x[:2].sum(0), True),
        (lambda x: x[-2:].sum(0), True),
        (lambda x: x[1] + 1, True),
        (lambda x: x / max(x.shape[0], 2), False),
        (lambda x: x[x > 0].sum(), False),
        (lambda x: x.squeeze(), True),
        (lambda x: x.squeeze((0, 2)), True),
        (lambda x: x.squeeze(-1), False),
        (lambda x: x + 1 if x.shape[0] > 0 else x - 1, False),
        (lambda x: nn.functional.instance_norm(x.mT).reshape(-1), False),
    ],
)
def test_a_range_from_one_is_refused_if_the_model_does_something_else_there(function, differs):
    """The tracer takes every open size for at least 2."""

    def check(least):
        shapes = [({0: Dim("batch", min=least, max=8)},)]
        traced, conditions = program.traced(Block(function), (x,), {}, shapes, fuses=False)
        program.require_whole_ranges(traced, conditions, list(program.inputs_of(traced, [x])))

    x = torch.randn(4, 3, 1)
    check(3)
    with pytest.raises(Refused, match="all values of dimension 0") if differs else contextlib.nullcontext():
        check(1)


def test_the_replay_module_that_a_file_brings_serves_with_no_compiler():
    code = "from solutions.replay import native\nnative.adopt(sys.argv[1])\nprint(native.module().Tapes.__name__)"
    assert serve(code, native.module().__file__, cache="/nowhere") == "Tapes\n"
