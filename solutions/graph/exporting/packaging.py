"""Exports a model: one file with its weights, our kernels, and AOTInductor's code for the rest."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from solutions.geometry import Refused
from solutions.graph import building, compiling
from solutions.graph.exporting import archive, program
from solutions.graph.exporting.inputs import in_order
from solutions.graph.exporting.loading import target_of
from solutions.graph.model import check_model
from solutions.ops import replaying
from solutions.replay import native
from solutions.runtime import Plan, inductor_private, torch_private
from solutions.runtime.kernel import Kernel, build_all, digest_of, library_of


def _examples(example_inputs: Any) -> tuple[list[torch.Tensor], tuple[Any, ...], dict[str, Any]]:
    """Returns dense copies of the tensors, and the arguments and keywords that they make."""
    if isinstance(example_inputs, Mapping):
        given = (), dict(example_inputs)
    else:
        given = (*(example_inputs if isinstance(example_inputs, tuple | list) else [example_inputs]),), {}
    values, spec = torch_private.flatten(given)
    if others := sorted({type(each).__name__ for each in values if not torch.is_tensor(each)}):
        raise TypeError(f"example_inputs must hold only tensors, but has {', '.join(others)}: fix those in a wrapper")
    if not values:
        raise ValueError("example_inputs must hold a tensor")
    tensors = [in_order(each.detach(), list(each.dim_order())).clone() for each in values]
    arguments, keywords = torch_private.unflatten(tensors, spec)
    return tensors, arguments, keywords


def _libraries(plans: Sequence[Plan], progress: bool) -> dict[str, str]:
    """Many plans share a source, above all those for a range of sizes."""
    unlike = {digest_of(plan.source()): plan for plan in plans}
    build_all(map(Kernel, unlike.values()), progress)
    return {name: library_of(Path(p.file).stem, p.source(), p.machine) for name, p in unlike.items()}


def export(model: nn.Module, example_inputs: Any, path: str | os.PathLike[str], dynamic_shapes: Any = None) -> None:
    """Writes `model`, fused for inference on the GPU that it is on, to one file that `load` runs with no compiler.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keywords. `dynamic_shapes` is that of
    `torch.export.export`, and each of its dimensions needs a `max`. If this fails, an older file stays as it was.
    """
    check_model(model)
    tensors, arguments, keywords = _examples(example_inputs)
    state = [*tensors, *model.parameters(), *model.buffers()]
    device, path = next((each.device for each in state if each.is_cuda), torch.device("cpu")), Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"path must name a file, but {path} is a folder")
    with tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent) as scratch, torch.no_grad():
        fuses = bool(compiling.device_type(state))
        traced, conditions = program.traced(model, arguments, keywords, dynamic_shapes, fuses)
        inputs, found = list(program.inputs_of(traced, tensors)), program.Rewritten({}, [], {}, 0)
        try:
            assumed = program.require_whole_ranges(traced, conditions, inputs)
            with torch_private.without_autocast():
                found = program.rewritten(traced, inputs, device) if fuses else found
        except Refused as why:
            raise ValueError(f"the model cannot be exported for these inputs, since {why}") from None
        libraries = _libraries(found.plans, device.type == "cuda")
        manifest: dict[str, Any] = {"target": target_of(device), "blocks": found.blocks, "kernels": list(libraries)}
        manifest |= {"inputs": [each._asdict() for each in inputs], "keywords": list(keywords), "assumptions": assumed}
        replays = device.type in replaying.DEVICES and found.layers >= building.LEAST_REPLAYED and native.module()
        libraries |= {native.NAME: replays.__file__} if replays else {}
        draft = Path(scratch, "model.pt2")
        with torch_private.without_autocast():
            inductor_private.package_with_inductor(
                traced, str(draft), building.inlined_reads(found.plans), **found.options
            )
        archive.add(draft, manifest | {"replays": bool(replays)}, libraries)
        draft.replace(path)
