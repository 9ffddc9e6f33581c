"""Walks large tensors in pieces, so that no temporary is as large as they are."""

from collections.abc import Iterator

import torch

CHUNK_ELEMENTS = 1 << 26


def chunks(*tensors: torch.Tensor) -> Iterator[tuple[tuple[int, ...], tuple[torch.Tensor, ...]]]:
    """Yields matching views of tensors of one shape, each with the index of its first element."""
    pending = [((0,) * tensors[0].dim(), tensors)] if tensors[0].numel() else []
    while pending:
        origin, views = pending.pop()
        first = views[0]
        if first.numel() <= CHUNK_ELEMENTS:
            yield origin, views
            continue
        dim = max((d for d in range(first.dim()) if first.shape[d] > 1), key=first.stride)
        half = first.shape[dim] // 2
        moved = tuple(start + half * (d == dim) for d, start in enumerate(origin))
        pending.append((moved, tuple(view.narrow(dim, half, first.shape[dim] - half) for view in views)))
        pending.append((origin, tuple(view.narrow(dim, 0, half) for view in views)))
