"""The families of kernels that the planner asks. Each one knows which layers it takes."""

from solutions.dense.flat import FLAT
from solutions.dense.gather import GATHER
from solutions.dense.general import DENSE_GENERAL
from solutions.dense.phased.gemm import PHASED
from solutions.dense.phased.narrow import NARROW
from solutions.dense.staged import STAGED
from solutions.depthwise.box import BOX
from solutions.depthwise.cells import CELLS
from solutions.depthwise.stencil import DEPTHWISE_GENERAL, STENCIL
from solutions.pointwise.product import POINTWISE
from solutions.pool.broadcast import BROADCAST
from solutions.pool.general import POOL_GENERAL
from solutions.pool.images import IMAGES
from solutions.pool.maximum import MAX_GENERAL, MAX_STENCIL
from solutions.pool.runs import RUNS
from solutions.pool.stencil import POOL_STENCIL

GENERAL = DENSE_GENERAL, DEPTHWISE_GENERAL, POOL_GENERAL, MAX_GENERAL
CONVOLVING = STAGED, FLAT, PHASED, NARROW, GATHER, POINTWISE, STENCIL, BOX, CELLS
FAMILIES = *CONVOLVING, RUNS, POOL_STENCIL, IMAGES, BROADCAST, MAX_STENCIL, *GENERAL
# A network has dozens of pointwise layers, and this family's builds serve many sizes each.
FEW_BUILDS = POINTWISE, *GENERAL
