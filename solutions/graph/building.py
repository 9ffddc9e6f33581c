"""Takes the ATen graphs of one call through their rewrites, builds their kernels, and has Inductor compile the rest."""

import contextlib
import copy
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import fx

from harness.build import BuildError, ToolchainError
from harness.build.journal import JOURNAL
from solutions.epilogue import totals
from solutions.geometry import Refused
from solutions.graph import outcome, rewriting
from solutions.graph.candidates.blocks import is_convolution
from solutions.graph.candidates.folding import FOLDED
from solutions.graph.capture import effects, joint, meetings, strided
from solutions.graph.capture.sharing import Sharing
from solutions.graph.nodes.editing import VIEWS, kind_of
from solutions.graph.nodes.values import fake_of, is_number
from solutions.graph.report import Report, parameters_of
from solutions.graph.splice import hoisting, overlapping, taping, watching
from solutions.graph.splice.buffers import make_buffers
from solutions.graph.splice.grouping import group_small_work
from solutions.graph.splice.hoisting import Boxed
from solutions.graph.splice.ranges import Range, open_factors
from solutions.graph.splice.replaying import replayer
from solutions.graph.splice.saved import Saved
from solutions.graph.tracing import Traced
from solutions.ops import fused, replaying, stand_ins
from solutions.ops.stand_ins import build_available
from solutions.replay import native
from solutions.runtime import Plan, contest, dynamo_private, inductor_private, torch_private
from solutions.runtime.kernel import Builder

CUDA_GRAPHS = "triton.cudagraphs"  # Inductor's option.
LEAST_REPLAYED = 8  # Convolutions in a call. Fewer repay the build of the C++ that plays tapes only in training.
NORM_READS = 8  # A norm's second pass reads five tensors or more, and should still be one kernel with what follows it.
MOST_ROUNDS = 3  # Of timing. A winner can change what the next layer may take in, and so bring on another contest.


class Call(NamedTuple):
    """What is known of the call that Dynamo has captured."""

    graph: fx.Graph  # Dynamo's.
    device: torch.device
    compiles: bool  # Whether Inductor takes what is left.
    options: dict[str, Any]  # Inductor's.
    place: Any  # In the model's code.
    symbols: Mapping[Any, int]  # The place of the input that brings each.
    seen: Mapping[Any, Sequence[int]]  # The values that each symbol has had.


def rewritten(
    modules: Sequence[fx.GraphModule], device: torch.device, donated: Collection[str] = ()
) -> list[outcome.Rewritten]:
    """Rewrites the modules' graphs. Where the estimates had to decide, it has the clock do so and starts again.

    The kernels of a contest are built while the later layers are planned.
    """
    originals = [module.graph for module in modules]
    for left in reversed(range(MOST_ROUNDS + 1)):
        for module, original in zip(modules, originals, strict=True):
            module.graph = copy.deepcopy(original)
        with contextlib.closing(Builder()) as builder:
            ahead = builder if left and contest.can_time(device) else None
            found = [rewriting.rewrite(module.graph, device.type, donated, ahead) for module in modules]
            contests = [each for own in found for each in own.contests]
            if not (contests and contest.can_time(device)):
                break
            if not left:
                contest.waive(contests)
                break
            try:
                builder.wait(progress=True)
                with torch_private.without_dispatch_modes():
                    contest.hold(contests)
            except (BuildError, ToolchainError):
                break  # The first call raises it, where Dynamo would wrap it in an error of its own.
    return found


def _is_trivial(node: fx.Node) -> bool:
    ours = getattr(node.target, "namespace", "") == "kernelgauge"
    free = node.target is operator.getitem or kind_of(node) in VIEWS or is_number(node) or "val" not in node.meta
    return ours or node.op != "call_function" or free


def inlined_reads(plans: Sequence[Plan]) -> int:
    return NORM_READS * any(plan.file == totals.FILE for plan in plans)


def _compiled(module: fx.GraphModule, options: dict[str, Any] | None, plans: Sequence[Plan]) -> Boxed:
    """Without `options`, the graph runs as it is. A backward pass must free what was saved as it goes."""
    needed = make_buffers(module.graph)
    module.recompile()
    if options is None or all(map(_is_trivial, module.graph.nodes)):
        return lambda values: module.forward(*values)
    options = needed | options
    fakes = [fake_of(node) for node in module.graph.find_nodes(op="placeholder")]
    try:
        with inductor_private.floats_left_open(), inductor_private.wrapping_generated_code(watching.watched):
            return inductor_private.compile_with_inductor(
                inductor_private.taking_a_list(module), fakes, inlined_reads(plans), **options
            )
    except Exception as error:
        if not any(map(stand_ins.lacks_compiler, filter(torch.is_tensor, fakes))):
            raise
        stand_ins.warn(f"PyTorch's compiler has failed too, with {type(error).__name__}")
        return _compiled(module, None, plans)


class Passes:
    """The forward pass of a call, and its backward pass if it has one. Raises Refused if PyTorch should take both."""

    def __init__(self, traced: Traced, call: Call, report: Report) -> None:
        self.call, self.report, self.tf32 = call, report, torch_private.tf32_allowed()
        self.pending: list[Callable[[], None]] = []  # What the first call waits for.
        self._as_traced, forward = traced.backward, traced.forward
        modules = [forward]
        if traced.backward:
            modules.append(fx.GraphModule(traced.backward, copy.deepcopy(traced.backward.graph)))
        options = (meetings.AS_EAGER if traced.meets else {}) | call.options
        self.range = Range(open_factors([each.graph for each in modules]), call.symbols, call.device)
        self._sharing = Sharing(forward.graph)
        # Whether the host's share of a call is worth work of its own.
        self._is_long = bool(traced.backward) or sum(map(is_convolution, forward.graph.nodes)) >= LEAST_REPLAYED
        plays = call.device.type in replaying.DEVICES and self._is_long
        if plays and not options.get(CUDA_GRAPHS):
            native.start()
        plans = self._rewrite(modules)
        if misleads := not traced.backward and strided.misleads_inductor(forward.graph):
            report.remark(f"runs the rest uncompiled ({strided.MISREAD})")
        replayed = self._replayer(forward) if options.pop(CUDA_GRAPHS, False) else None
        hoisted, compiles = hoisting.hoist(forward.graph), call.compiles and not misleads
        for each in modules if compiles and self._is_long else ():
            options = group_small_work(each.graph) | options
        if traced.backward and compiles:
            strided.hold_results(forward.graph)
        # Inductor would put each convolution that is left into channels last, between copies that were not timed.
        options = {"layout_optimization": not self.range.blocks} | options
        first, *rest = (_compiled(each, options if compiles else None, plans) for each in modules)
        self._runs = [replayed(hoisted(first)) if replayed else hoisted(first), *rest]
        if plays and not replayed:
            self._play_from_tapes(modules, misleads)

    def _rewrite(self, modules: Sequence[fx.GraphModule]) -> list[Plan]:
        """Our kernels are then built while PyTorch compiles the rest."""
        kind, traced = self.call.device.type, [each.graph for each in modules]
        found = rewritten(modules, self.call.device, self._sharing.alone)
        self._saved = Saved(modules[-1].graph)
        self._sharing.drop_views(modules[0].graph)
        self._tokens = effects.drop_tokens(modules[0].graph)
        parameters = parameters_of(traced, dynamo_private.real_inputs(self.call.graph))
        notes = [note for each in found for note in each.notes]
        JOURNAL.folded |= any(FOLDED in note.text for note in notes)
        self.report.add(self.call.place, [each.graph for each in modules], notes, parameters)
        for each in found:
            outcome.explain(each)
        self.range.supply(block for each in found for block in each.blocks)
        if self._as_traced and not self.range.blocks:
            raise Refused("it needs gradients, and none of its passes would run our kernels")
        plans = [*(plan for each in found for plan in each.plans), *self.range.extend(self.call.seen)]
        builder = ThreadPoolExecutor(1)
        self.pending.append(builder.submit(build_available, plans, kind == "cuda").result)
        builder.shutdown(wait=False)
        return plans

    def _play_from_tapes(self, modules: Sequence[fx.GraphModule], misleads: bool) -> None:
        """Where a pass cannot have one tape, each of its blocks has its own."""

        def apart() -> None:
            self.report.remark("replays each block by itself, since no one tape could repeat a whole pass")
            fused.replay(self.range.blocks)

        if misleads or any(joint.is_more_than_a_call(node) for each in modules for node in each.graph.nodes):
            self.pending.append(apart)
        else:
            self.pending.append(native.module)
            pairs = zip(self._runs, modules, strict=True)
            self._runs = [taping.Taped(run, self.call.device, apart, module.buffers()) for run, module in pairs]

    def _replayer(self, module: fx.GraphModule) -> Callable[[Boxed], Boxed] | None:
        inputs = self.call.graph.find_nodes(op="placeholder")
        try:
            if len(inputs) != len(module.graph.find_nodes(op="placeholder")):
                raise Refused("its inputs share memory")
            state = [place for place, node in enumerate(inputs) if dynamo_private.is_state(node)]
            return replayer(module, state, self.call.device)
        except Refused as why:
            self.report.remark(f"runs without the CUDA graphs that its mode asks for ({why})")
            return None

    def forward(self, values: list[Any]) -> Any:
        results = self._runs[0](list(values := values[self._tokens :]))
        return results if self._sharing.is_settled else self._sharing.finish(results, values)

    def backward(self, values: list[Any]) -> Any:
        """As in eager PyTorch, it goes by the setting of TF32 that holds now."""
        run, values, device = self._runs[1], self._saved.ready(values), self.call.device
        if self._as_traced and torch_private.tf32_allowed() != self.tf32:
            return self._as_traced.forward(*values)
        return overlapping.overlapped(run, values, device) if overlapping.is_captured(device) else run(values)
