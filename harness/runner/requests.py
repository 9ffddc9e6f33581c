"""These are the requests that the judge sends to a runner. Each gets one reply."""

import typing
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from harness.device.shared import Handle, Slot
from harness.problem.models import Recipe
from harness.runner.replies import Called, Checked, Constructed, Loaded, Precompiled, Reply

R = TypeVar("R", bound=Reply)


class Request(Generic[R]):
    """Every request extends this class, whose parameter is the type of the reply."""

    @classmethod
    def reply_type(cls) -> type[R]:
        return typing.get_args(cls.__orig_bases__[0])[0]  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Sandbox:
    scratch: Path  # The one folder that is the solution's to write to.
    buffers: Path  # It holds the tensors that a judge on a CPU shares.
    readable: list[Path]
    listed: list[Path]  # Python must list a folder to import from it.
    landlock: int  # The version to use.
    locks: Sequence[Path] = ()  # Folders in which a judge takes turns with others.


@dataclass(frozen=True)
class Surroundings:
    namespace: Path | None = None  # A reference whose names the solution starts with.
    sandbox: Sandbox | None = None
    imports: Sequence[str] = ()  # Modules to import first.


@dataclass(frozen=True)
class Load(Request[Loaded]):
    """Import a file. `baseline` is None for a solution."""

    path: Path
    baseline: str | None
    # If set, this runner only builds: for a GPU of this capability, which it cannot see, or for none if it is empty.
    ahead_for: tuple[int, ...] | None = None
    has_gpu_code: bool = False  # If so, and there is no GPU, the runner poses as a machine with one.
    reports_files: bool = False  # Whether to send an event for each file that the solution depends on.
    surroundings: Surroundings = Surroundings()


@dataclass(frozen=True)
class KernelBenchCheck(Request[Checked]):
    """Check the solution by KernelBench's own rule."""

    dtype: str


@dataclass(frozen=True)
class Weight:
    """Says where one of the reference's tensors lies. A model may hold it transposed, or in another shape."""

    slot: Slot
    transposed: bool


@dataclass(frozen=True)
class Weights(Request[Reply]):
    """Give a model these tensors, by its own names for them."""

    model: int
    buffer: Handle
    weights: dict[str, Weight]


@dataclass(frozen=True)
class Given:
    """Replaces the values of a tensor while a constructor runs, or only its value `instead_of` if that is set."""

    weight: Weight
    instead_of: float | None


@dataclass(frozen=True)
class Construct(Request[Constructed]):
    """Make a model, in place of any other of that number."""

    model: int
    recipe: Recipe
    weights: Handle
    given: dict[int, Given]  # By the serial number of the constructor's tensor.
    inputs: Handle
    arguments: list[Any]  # For the first call of a model that makes its weights then.
    describe: bool  # Whether to reply with the manifest of its tensors.


@dataclass(frozen=True)
class Drop(Request[Reply]):
    model: int


@dataclass(frozen=True)
class Hold(Request[Reply]):
    """Get the memory for a call of this model, and give none back until this is sent with no model."""

    model: int | None


@dataclass(frozen=True)
class ExampleCall:
    recipe: Recipe
    arguments: list[Any]  # With a meta tensor for each tensor.
    backward: bool


@dataclass(frozen=True)
class Precompile(Request[Precompiled]):
    """Make a model and call it once for each example, for the builds that this sets off."""

    examples: list[ExampleCall]
    tf32: bool
    seconds: float = 0  # For each example, or 0 for no limit. The reply lists those that ran out.


@dataclass(frozen=True)
class Gradients:
    """Names the gradients to return: of these input tensors, by position, and then of these parameters."""

    inputs: list[int]
    parameters: list[str]
    cotangents: list[Slot | None]


@dataclass(frozen=True)
class Call(Request[Called]):
    """Call a model. A call with `gradients` is sent inside a Forward, and then inside a Backward."""

    model: int
    inputs: Handle
    arguments: list[Any]  # With a Slot for each tensor.
    outputs: Handle | None
    tf32: bool
    written: list[int]  # The input tensors that it should write to. They are sent back after the outputs.
    updated: list[str]  # The tensors that it should update. They are reset before the call, and sent back last.
    gradients: Gradients | None = None
    compiled: bool = False  # Through torch.compile, in the runner of that baseline.
    spin: bool = False
    brief: bool = False  # Whether to reply with no look at the weights, since the judge's clock is running.
    poison: bool = False
    profile: bool = False
    resources: bool = False  # Whether the profile also says what each of the solution's kernels takes.
    count_work: bool = False
    order: int = 0  # The `journal.Order` in which the threads of an emulated block run.


@dataclass(frozen=True)
class Forward(Request[Reply]):
    """Run the forward pass of a call with `gradients`. It is not timed."""

    call: Call


@dataclass(frozen=True)
class Backward(Request[Called]):
    """Compute the gradients of the last Forward."""

    call: Call
