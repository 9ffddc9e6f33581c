"""Says in words what the judge checks under a set of options."""

import re
from collections.abc import Iterator

from harness.options import Options


def _tolerance(options: Options) -> str:
    given = [f"{name} is {value:g}" for name in ("atol", "rtol") if (value := getattr(options, name)) is not None]
    if given:
        return f"Each element is compared with the model's answer in float64, and {' and '.join(given)}."
    tf32 = "only where the model has a dense convolution" if options.tf32 else "nowhere"
    return (
        "Each element is compared with the model's answer in float64, and must be about as accurate as PyTorch's own. "
        f"Do not compute in a narrower type than the inputs have. TF32 is accurate enough {tf32}."
    )


def rules(options: Options, reference: str) -> Iterator[str]:
    """It reads the reference as text, since writing a prompt runs no problem."""
    mode = "train" if re.search(r"^TRAIN_MODE\b.*= *True", reference, re.MULTILINE) else options.mode
    yield f"Outputs must have the model's shapes, types and values. Both models run in {mode} mode."
    yield _tolerance(options)
    if options.dtypes:
        yield f"Inputs and weights are converted to {' and '.join(options.dtypes)}."
    if "channels_last" in options.layouts:
        yield "Inputs may come in channels-last memory format."
    if options.frozen_weights:
        yield "Make the same layers in the same order. Their weights are redrawn, but stay fixed once built."
    else:
        yield (
            "Keep the model's layers under their names. New weights are loaded into them between calls, "
            "norms included, so read them on every call."
        )
    yield "Every call gets fresh inputs, and every call is checked. Memory from `torch.empty` may hold NaN."
    if options.stress:
        yield "Inputs are also drawn with other signs and scales than `get_inputs` gives, so assume no range."
    if not options.only_case:
        yield "If the file lists other cases, the solution is checked on those too."
    if options.shrink:
        yield "It may be checked at smaller sizes, so take every size from the tensors and the constructor."
    yield "Change inputs and buffers just as the model does, and in no other way."
    if options.backward:
        yield "Gradients of the inputs and the parameters are checked too, so define a `torch.autograd.Function`."
    if options.require_custom:
        yield "Your own kernels must take at least half of the time. PyTorch may do the rest."
    else:
        yield "You may leave any part of the work to PyTorch."
    yield f"It has {options.build_timeout:g} s to build, and {options.timeout:g} s for all its calls."
    if options.sandbox is not False:
        yield "It runs confined, with no network and no access to other files."
    if options.timing:
        yield "A correct solution is scored by its time on the GPU, against PyTorch's."
