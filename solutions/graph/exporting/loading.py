"""Loads an exported model. It needs no compiler, no cache and no disk to write to."""

import contextlib
import os
import sys
import threading
from collections.abc import Mapping
from typing import Any

import torch

from solutions.geometry import machine_of
from solutions.graph.exporting import archive
from solutions.graph.exporting.assumptions import Assumption
from solutions.graph.exporting.encoding import decoded
from solutions.graph.exporting.inputs import Input
from solutions.ops import fused
from solutions.ops.library import raising_failures
from solutions.ops.repertoire import Repertoire
from solutions.replay import native
from solutions.runtime import inductor_private, kernel, store, torch_private

# Inductor builds its host code for the CPU at hand. Each of these also runs the code of the ones that it lists.
OLDER_CPUS = {"x86_64 AVX512": ("x86_64 AVX2", "x86_64 DEFAULT"), "x86_64 AVX2": ("x86_64 DEFAULT",)}


def target_of(device: torch.device) -> dict[str, Any]:
    """Describes what a model is exported for, in the form that JSON gives back."""
    capability, *sizes = machine_of(device)[:3]
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    return {
        "torch": str(torch.__version__),
        "cpu": f"{os.uname().machine} {torch.backends.cpu.get_cpu_capability()}",
        "machine": [device.type, *capability, *sizes],  # An H100 and an H200 agree in this.
        "name": name,
        "python": sys.implementation.cache_tag,
        "release": store.release(),
    }


def _described(target: Mapping[str, Any]) -> str:
    _, major, minor, multiprocessors, _ = target["machine"]
    return f"{target['name']} (sm_{major}{minor}, {multiprocessors} multiprocessors) beside a CPU with {target['cpu']}"


def _device_for(path: object, wanted: Mapping[str, Any], device: torch.device | str | None) -> torch.device:
    kind, remedy = wanted["machine"][0], "export it again on this machine"
    device = torch.device(device or kind)
    if device.type != kind or (kind == "cuda" and not torch.cuda.is_available()):
        raise ValueError(f"{path} was exported for {wanted['name']}, and cannot run on {device} here: {remedy}")
    device = torch.empty(0, device=device).device
    if wanted["torch"] != (own := target_of(device))["torch"]:
        raise ValueError(f"{path} needs torch {wanted['torch']}, and this is {own['torch']}: install that, or {remedy}")
    if wanted["machine"] != own["machine"] or wanted["cpu"] not in (own["cpu"], *OLDER_CPUS.get(own["cpu"], ())):
        theirs, ours = map(_described, (wanted, own))
        raise ValueError(f"{path} was exported for {theirs}, and this is {ours}: {remedy}")
    return device


def _on(device: torch.device) -> Any:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _repertoire(stored: Mapping[str, Any], same_release: bool) -> Repertoire:
    """Another release's planners may not know the picks, so they plan afresh and often come to the same kernels."""
    found = Repertoire(decoded(stored["block"]))
    found.picks, found.sources = dict(decoded(stored["picks"]) if same_release else ()), set(stored["sources"])
    return found


class Exported:
    """Is called as the model was. Its results need no gradients."""

    def __init__(self, runner: Any, manifest: Mapping[str, Any], device: torch.device) -> None:
        self.device, self._runner, self._lock = device, runner, threading.Lock()
        self._inputs, self._keywords = [*map(Input.from_json, manifest["inputs"])], manifest["keywords"]
        self._assumptions = [Assumption(*each) for each in manifest["assumptions"]]
        self._given, self._returned = map(torch_private.spec_from_text, runner.get_call_spec())

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        ordered = {name: keywords[name] for name in self._keywords if name in keywords} | keywords
        values, spec = torch_private.flatten((arguments, ordered))
        if spec != self._given:
            names = ", ".join(each.name for each in self._inputs)
            raise TypeError(f"the model takes {names}, in the places and containers in which they were exported")
        symbols: dict[str, tuple[int, str]] = {}
        tensors = [each.fitted(x, self.device, symbols) for each, x in zip(self._inputs, values, strict=True)]
        found = {symbol: value for symbol, (value, _) in symbols.items()}
        for assumption in self._assumptions:
            if not assumption.holds(found):
                raise ValueError(f"the model needs another export for these sizes, since {assumption.failure}")
        # The lock is held only while the launches are queued, on the calling thread's stream.
        with self._lock, torch.no_grad(), torch_private.without_autocast(), _on(self.device), raising_failures():
            results = self._runner.run(tensors)
        return torch_private.unflatten(results, self._returned)


def load(path: str | os.PathLike[str], device: torch.device | str | None = None) -> Exported:
    """Loads a file that `export` has written, onto `device` or else the current GPU.

    The file holds machine code, which this runs. So load only files that you trust.
    """
    with archive.opened(path) as package:
        manifest = package.manifest()
        device = _device_for(path, wanted := manifest["target"], device)
        own, machine = target_of(device), machine_of(device)
        blocks = {
            name: _repertoire(each, wanted["release"] == own["release"]) for name, each in manifest["blocks"].items()
        }
        for name in (each for each in manifest["kernels"] if (each, machine) not in kernel.SHIPPED):
            with package.library(name) as library:
                kernel.SHIPPED[name, machine] = kernel.launcher_in(library)
        if replays := manifest["replays"] and all(wanted[part] == own[part] for part in ("release", "python")):
            with package.library(native.NAME) as library:
                native.adopt(library)
        with package.compiled_model() as library, _on(device):
            runner = inductor_private.packaged_runner(str(library), device)
    registered = [fused.BLOCKS.setdefault(name, block) for name, block in blocks.items()]
    fused.replay(registered if replays else ())
    return Exported(runner, manifest, device)
