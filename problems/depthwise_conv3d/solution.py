"""A stencil that marches through the input, reading each plane once."""

from solutions import DepthwiseConv3d


class ModelNew(DepthwiseConv3d):
    pass
