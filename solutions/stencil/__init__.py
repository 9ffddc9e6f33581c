"""Plans the stencils of depthwise convolution and pooling, which share primitives/march.cuh."""
