"""Runs our passes of a convolution without gradients, as cheaply as the host can launch them."""

from typing import NamedTuple

import torch

from solutions.geometry import Arguments
from solutions.replay import native, recording
from solutions.replay.recording import Function, Tensors
from solutions.routing import routes


class Ours(NamedTuple):
    forward: Function  # Of the input, the weights and the bias.
    gradients: Function  # Of dy, the input and the weights, with the `bits` of those that are wanted.


def _taped(function: Function) -> Function:
    plain = torch.no_grad()(function)
    if not native.module():
        return plain
    tapes = recording.tapes(function)
    return lambda operands, number: tapes(operands, number) or plain(operands, number)


def ours(arguments: Arguments, taped: bool = True) -> Ours:
    def forward(operands: Tensors, _: int) -> Tensors:
        return [routes.forward(arguments, True, *operands)]

    def gradients(operands: Tensors, wanted: int) -> Tensors:
        return routes.gradients(arguments, True, operands, recording.flags(wanted))

    return Ours(_taped(forward), _taped(gradients)) if taped else Ours(forward, gradients)
