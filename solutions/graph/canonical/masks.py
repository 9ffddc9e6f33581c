"""Has the gradient of a ReLU behind a norm find its mask in the norm's input, which it reads anyway."""

from typing import Any

from torch import fx

from solutions.graph.capture import meetings
from solutions.graph.nodes.editing import ALIASES, aten, kind_of, value_of
from solutions.graph.nodes.rounding import MOMENTS, origin_of
from solutions.graph.nodes.values import Value


def _follows_a_norm_alone(relu: Any) -> bool:
    sources, count = meetings.sources_of(relu), value_of(relu).numel()
    ends = [each for each in sources if kind_of(each) not in meetings.STEPS]
    full = [each for each in ends if isinstance(value := value_of(each), Value) and value.numel() == count]
    return len(full) == 1 and any(kind_of(each) in MOMENTS for each in ends)


def mask_by_inputs(joint: fx.Graph) -> None:
    """PyTorch compares the result with zero, and the input compares alike."""
    for node in (node for node in joint.nodes if node.target in (aten.le.Scalar, aten.gt.Scalar) and node.args[1] == 0):
        relu: Any = node.args[0]
        while kind_of(relu) in ALIASES or (kind_of(relu) is aten._to_copy and origin_of(relu) is not relu):
            relu = relu.args[0]
        keeps_sign = kind_of(relu) in (aten.relu, aten.leaky_relu) and all(
            isinstance(slope, int | float) and slope >= 0 for slope in relu.args[1:]
        )
        if keeps_sign and _follows_a_norm_alone(relu):
            node.update_arg(0, relu.args[0])
