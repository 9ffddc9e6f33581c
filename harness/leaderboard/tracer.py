"""A worker that lists what a solution and its reference would do on a GPU, without doing it.

Models run on CPU tensors whose memory is never touched. PyTorch's operators are noted and not run, and the library's
launches are noted through `harness.build.dry_run`.
"""

import functools
import mmap
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._guards import active_fake_mode
from torch._prims_common import suggest_memory_format
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from harness.build import NotEmulated, dry_run, loader
from harness.build.journal import JOURNAL
from harness.errors import UsageError, one_line
from harness.judge.messages import End, Error
from harness.judge.problem import Problem
from harness.judge.trial import recipe_for
from harness.leaderboard.trace import Row, Traced, TraceRequest, Untraceable, fake_address
from harness.options import Options
from harness.problem import models
from harness.problem.source import run_module
from harness.process.channel import Parent
from harness.runner import no_gpu

CPU = torch.device("cpu")


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _as_convolved(result: torch.Tensor, *factors: torch.Tensor) -> torch.Tensor:
    """A real convolution gives channels last if either factor has them. One on meta tensors never does."""
    last = {suggest_memory_format(each) for each in factors} - {torch.contiguous_format}
    return torch.empty_like(result, memory_format=last.pop()) if last else result


class Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[str | tuple[Any, ...]] = []  # Each is a note or a launch.
        self.storages: list[torch.UntypedStorage] = []  # They are kept alive, so that no address is used twice.
        self.notes_strides = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Lets Dynamo run, so that the graphs which the library rewrites are noted as they would run."""
        return True

    def _index(self, address: int) -> int | None:
        inside = (i for i, each in enumerate(self.storages) if 0 <= address - each.data_ptr() < each.nbytes())
        return next(inside, None)

    def _allocate(self, like: torch.Tensor) -> torch.Tensor:
        """Mapped memory costs nothing until it is touched, and lies where no size or stride looks like an address."""
        memory = mmap.mmap(-1, like.untyped_storage().nbytes() or 1, flags=mmap.MAP_PRIVATE)
        self.storages.append(storage := torch.frombuffer(memory, dtype=torch.uint8).untyped_storage())
        return torch.empty(0, dtype=like.dtype).set_(storage, 0, like.shape, like.stride())

    def _disguised(self, word: int) -> int:
        """Replaces an address by one that says which allocation it lies in, and leaves other numbers alone."""
        index = self._index(word)
        return word if index is None else fake_address(index, word - self.storages[index].data_ptr())

    def _describe(self, tensor: torch.Tensor) -> str:
        strides = [stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        address = self._disguised(tensor.data_ptr()) if self._index(tensor.data_ptr()) is not None else 0
        return f"{address:016x} {tensor.dtype} {list(tensor.shape)} {strides * self.notes_strides}"

    def note(self, what: str, values: Any) -> None:
        self.steps.append(f"{what} {tree_map_only(torch.Tensor, self._describe, values)}")

    def note_launch(self, unit: dry_run.Unit, arguments: list[dry_run.Argument]) -> None:
        self.steps.append((unit.source, unit.flags, unit.include_path, tree_map_only(int, self._disguised, arguments)))

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if active_fake_mode():  # A compiler is tracing.
            return operator(*arguments, **keywords)
        if operator.namespace != "aten":
            with self:
                return operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *arguments, **keywords)
        leaves = tree_leaves([arguments, keywords])
        device = keywords.get("device") or next((t.device for t in leaves if isinstance(t, torch.Tensor)), CPU)
        if operator.is_view or device != CPU:
            return operator(*arguments, **keywords)
        if torch.Tag.data_dependent_output in operator.tags:
            if any(self._index(t.data_ptr()) is not None for t in leaves if isinstance(t, torch.Tensor)):
                raise NotEmulated("it reads a value that it has computed")
            return operator(*arguments, **keywords)  # A tensor that was made from Python's numbers holds them.
        given, named = tree_map_only(torch.Tensor, _on_meta, (arguments, keywords))
        written = {id(copy): leaf for copy, leaf in zip(tree_leaves([given, named]), leaves, strict=True)}
        shapes = operator(*given, **named | ({"device": "meta"} if "device" in named else {}))
        if operator is torch.ops.aten.convolution.default:
            shapes = _as_convolved(shapes, *given[:2])
        result = tree_map_only(
            torch.Tensor, lambda t: written[id(t)] if id(t) in written else self._allocate(t), shapes
        )
        if "empty" not in operator.name():
            self.note(f"{operator} {torch.backends.cuda.matmul.allow_tf32}", [arguments, keywords, result])
        return result


def _trace(tracer: Tracer, factory: Callable[..., Any], problem: Problem, row: Row) -> None:
    """Adds the steps of the call that is timed, which is never a model's first."""
    recipe, backward = recipe_for(problem, row.run, Options(mode=row.mode), seed=0), row.run.backward

    def placed(tensor: torch.Tensor) -> torch.Tensor:
        tensor = models.convert(tensor, CPU, recipe.dtype, recipe.channels_last)
        return tensor.requires_grad_(backward and tensor.is_floating_point())

    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = row.tf32, False
    with tracer, torch.set_grad_enabled(backward):
        arguments = tree_map_only(torch.Tensor, placed, problem.inputs(row.run.case))
        drawn = len(tracer.steps)
        model = models.build(factory, recipe, CPU)
        leaves = [leaf for leaf in (*tree_leaves(arguments), *model.parameters()) if isinstance(leaf, torch.Tensor)]
        for _ in range(2):
            outputs = models.flatten(model(*arguments)) if backward else []
            cotangents = [torch.empty_like(output) for output in outputs]
            del tracer.steps[drawn:]
            tracer.note("given", [leaves, cotangents])
            results = models.gradients(outputs, cotangents, leaves) if backward else models.flatten(model(*arguments))
            tracer.note("returned", results)


def _refuse_builds(event: str) -> None:
    raise NotEmulated("it builds an extension of its own")


def _without_inductor(compile_: Callable[..., Any], *given: Any, backend: Any = "inductor", **keywords: Any) -> Any:
    """Stands in for `torch.compile`. Inductor's kernels would run on the CPU, and no trace would show them."""
    if backend == "inductor":
        raise NotEmulated("it has Inductor compile a part of its own")
    return compile_(*given, backend=backend, **keywords)


def main(parent: Parent) -> None:
    request: TraceRequest = parent.receive()
    job = request.job
    sys.path.insert(0, str(request.folder))
    loader.install()
    no_gpu.pose_as_gpu()
    JOURNAL.notify = _refuse_builds
    torch.compile = functools.partial(_without_inductor, torch.compile)  # type: ignore[assignment]
    tracer = Tracer()
    dry_run.current = dry_run.DryRun(request.gpu, tracer.note_launch)
    try:
        problem = Problem(job.name, job.reference, request.options)
        solution = run_module(job.solutions[0], "kernelgauge_solution").ModelNew
        for row in request.rows:
            tracer.steps, tracer.storages, dry_run.current.winners = [], [], row.plans or {}
            if row.run.case in (*problem.cases, *problem.check_cases):
                tracer.note("declared", [problem.allows_tf32, problem.flops(row.run.case)])
                for factory in (problem.model, solution):
                    # The strides that a reference gets here are not a GPU's, and vary with torch's version.
                    tracer.notes_strides = factory is solution
                    _trace(tracer, factory, problem, row)
            sizes = [storage.nbytes() for storage in tracer.storages]
            parent.send(Traced(tracer.steps, sizes, torch.__version__))
    except NotEmulated as error:
        parent.send(Untraceable(str(error)))
    except Exception as error:
        parent.send(Error(str(error) if isinstance(error, UsageError) else one_line(error)))
    parent.send(End())
