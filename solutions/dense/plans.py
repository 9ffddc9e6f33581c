"""Plans the passes of a dense convolution, and the copy that brings a tensor into the GEMMs' form."""

from typing import Literal

from solutions.dense import gemm, weight_gemm
from solutions.dense.geometry import Dense, Side
from solutions.kernel import INT32_LIMIT, Layout, Plan
from solutions.tensors import dense

# From the big side to the small one, from the small side to the big one, and from both to the weights.
Role = Literal["gather", "scatter", "weight"]


def packed(layer: Dense, side: Side, big: bool) -> Layout | None:
    """The layout of the copy that the GEMMs must read in place of `side`, or None if they can read it as it is."""
    size, stride = side.layout.size, side.layout.stride
    wanted = Side(dense((size[0], layer.merged_groups * layer.pitch(big), *size[2:]), channels_last=True))
    widths = (each.vector(layer.dtype.itemsize, layer.pitch(big)) for each in (side, wanted))
    # A slice of a larger tensor reaches further than `Dense.tensor_cores` has allowed for.
    reaches = (
        n + 2 * (w.before + w.size * w.dilation + w.stride) * (not w.is_identity)
        for n, w in zip(size[2:], layer.windows, strict=True)
    )
    near = sum(reach * step for reach, step in zip(reaches, stride[2:], strict=True) if reach > 1) < INT32_LIMIT
    fits = size == wanted.layout.size and (stride[1] == 1 or size[1] == 1) and len(set(widths)) == 1
    return None if fits and near else wanted.layout


def repack(layer: Dense, source: Layout, big: bool) -> Plan:
    per_word = 4 // layer.dtype.itemsize
    words = layer.merged_groups * layer.pitch(big) // per_word
    strides = zip(source.size[2:], source.stride[2:], dense(source.size, False).stride[2:], strict=True)
    constants = {
        "kChannels": layer.channels(big),
        "kPitch": layer.pitch(big),
        "kTileChannels": min(1 << (words - 1).bit_length(), 32) * per_word,
        "kFlat": all(size == 1 or stride == wanted for size, stride, wanted in strides),
    }
    return Plan("dense/repack.cu", layer.dtype, constants, {})


def general(layer: Dense, role: Role) -> Plan:
    if role == "weight":
        return Plan("dense/weight_general.cu", layer.dtype, {}, layer.settings(layer.groups))
    return Plan("dense/general.cu", layer.dtype, {"kTransposed": role == "scatter"}, layer.settings(layer.groups))


def tilings(layer: Dense, role: Role, source: Side, target: Side) -> list[gemm.Tiling | weight_gemm.Tiling]:
    """For the weights, the source is the big side and the target the small one."""
    if role == "weight":
        return list(weight_gemm.tilings(layer, source, target))
    return list(gemm.tilings(layer, role == "scatter", source, target))


def choose(layer: Dense, role: Role, source: Side, target: Side) -> Plan:
    if not layer.tensor_cores:
        return general(layer, role)
    return min(tilings(layer, role, source, target), key=lambda tiling: tiling.clocks()).plan()
