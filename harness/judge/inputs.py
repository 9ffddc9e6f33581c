"""Draws a case's inputs into the buffer that the runners map."""

from typing import Any

import psutil
import torch
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from harness.device.shared import Buffer, Slot, lay_out
from harness.errors import UsageError
from harness.judge import stress
from harness.judge.modes import LimitSize
from harness.judge.problem import Problem
from harness.problem import models
from harness.problem.state import extremes_of

# Host bytes that judging takes for each element of input or output: copies in three processes, and float64 temporaries.
HOST_BYTES_PER_ELEMENT = 48
_ROW_WORDS = 1021


def most_host_elements() -> int:
    return psutil.virtual_memory().available // HOST_BYTES_PER_ELEMENT


def _sample(span: torch.Tensor) -> bytes:
    picked = span[:: span.numel() // 65521 + 1].clone(memory_format=torch.contiguous_format)
    return picked.view(torch.uint8).cpu().numpy().tobytes()


class Inputs:
    def __init__(self, problem: Problem, case: str, recipe: models.Recipe, device: torch.device) -> None:
        self._problem, self._case, self._recipe, self.device = problem, case, recipe, device
        self._draws_on = device
        self._first_seeds: dict[int, int] = {}
        self._words = 0
        self.buffer: Buffer | None = None
        self.arguments: list[Any] = []  # With a Slot for each tensor.
        self.slots: list[Slot] = []
        self.cotangents: list[Slot | None] = []
        self.fingerprint = 0
        self.written: list[int] = []  # The positions of the tensors that the reference writes to.
        self._kept: dict[Slot, torch.Tensor] = {}

    def _generate(self, seed: int) -> list[Any]:
        models.seed_everything(seed, self.device)
        if self._draws_on.type == "cuda":
            try:
                with self._draws_on:
                    return self._problem.inputs(self._case)
            except UsageError:  # It uses a generator or a library that works on the CPU only.
                self._draws_on = torch.device("cpu")
                return self._generate(seed)
        with LimitSize(most_host_elements()):
            return self._problem.inputs(self._case)

    def draw(self, seed: int, kind: stress.Stress | None, gradients_of: list[torch.Tensor | None]) -> None:
        """Draws the inputs, and a cotangent in the shape of each tensor in `gradients_of`."""
        leaves, tree = tree_flatten(self._generate(seed))
        places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        if any(leaves[index].layout != torch.strided for index in places):
            raise UsageError(f"the reference {self._problem.path} has sparse inputs, which are not supported")
        recipe = self._recipe
        for index in places:
            leaves[index] = models.convert(leaves[index], self.device, recipe.dtype, recipe.channels_last)
        slots, end = lay_out([*(leaves[index] for index in places), *(y for y in gradients_of if y is not None)])
        self._words = -(-end // (8 * _ROW_WORDS)) * _ROW_WORDS
        if self.buffer is None or self.buffer.handle.nbytes < 8 * self._words:
            self.close()
            self.buffer = Buffer.allocate(8 * self._words, self.device)

        self.slots, rest = slots[: len(places)], iter(slots[len(places) :])
        for index, slot in zip(places, self.slots, strict=True):
            self.buffer.write(slot, leaves[index])
            leaves[index] = slot
        self.arguments = tree_unflatten(leaves, tree)
        self.cotangents = [None if y is None else next(rest) for y in gradients_of]

        # Timed calls must get values that the solution has not seen, even if get_inputs fixes its own seed.
        spans = [self.buffer.span(slot) for slot in self.slots]
        sample = hash(tuple(map(_sample, spans)))
        repeated = self._first_seeds.setdefault(sample, seed) != seed
        for span in spans:
            if repeated:
                stress.vary(span, seed)
            if kind:
                stress.apply(span, kind, seed)
        generator = torch.Generator(self.device).manual_seed(seed + 1)
        for cotangent in filter(None, self.cotangents):
            self.buffer.span(cotangent).normal_(generator=generator)
        self._kept = {self.slots[index]: spans[index].clone() for index in self.written}
        self.fingerprint = self._checksum()

    def restore(self) -> None:
        """Undoes a call's writes to the inputs that the reference writes to."""
        assert self.buffer
        for slot, kept in self._kept.items():
            self.buffer.span(slot).copy_(kept)

    def silence(self, masks: list[torch.Tensor]) -> None:
        """Zeroes each output's cotangent where its mask is set."""
        for slot, mask in zip(self.cotangents, masks, strict=True):
            if slot:
                self.view(slot).masked_fill_(mask, 0)
        self.fingerprint = self._checksum()

    def have_negatives(self) -> bool:
        floats = (self.view(slot) for slot in self.slots if slot.dtype.is_floating_point)
        return any(extremes[0] < 0 for extremes in map(extremes_of, floats) if extremes)

    def _checksum(self) -> int:
        """Sums along rows and along columns, so that a permutation shows too. The guards between tensors are in it."""
        assert self.buffer
        words = self.buffer.view(Slot(0, (self._words // _ROW_WORDS, _ROW_WORDS), (_ROW_WORDS, 1), torch.int64))
        rows = words.sum(1)
        rows *= torch.arange(1, 2 * len(rows), 2, device=self.device)
        return hash((int(rows.sum()), *words.sum(0).tolist()))

    def changed(self) -> bool:
        return self._checksum() != self.fingerprint

    def view(self, slot: Slot) -> torch.Tensor:
        assert self.buffer
        return self.buffer.view(slot)

    def tensors(self) -> list[Any]:
        return tree_map_only(Slot, self.view, self.arguments)

    def close(self) -> None:
        if self.buffer:
            self.buffer.close()
