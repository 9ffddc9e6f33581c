"""A tape calls PyTorch's operators and launches Inductor's kernels itself, with the arguments that they were given."""

import ctypes
import struct
import types
import weakref

import pytest
import torch
from torch._inductor.runtime.static_triton_launcher import StaticallyLaunchedCudaKernel

from solutions.replay import driver, native, recording

aten, POINTER = torch.ops.aten, ctypes.c_void_p
CALLS = {
    "numbers for tensors": lambda a, b: [aten.add.Tensor(a.int(), 2, alpha=3), aten.mul.Tensor(b.half(), 0.1)],
    "lists of tensors": lambda a, b: [torch.cat([b, a, b], 1), *torch._foreach_sub([a, b], [b, b])],
    "a list with gaps": lambda a, b: [a[:, b[0].argsort()]],
    "types and formats": lambda a, b: [a.view(1, 2, 2, 3).to(torch.float64, memory_format=torch.channels_last)],
    "tensors by name": lambda a, b: [
        torch.searchsorted(a, b, sorter=a.argsort()),
        torch.mm(a, b.T, out=a.new_empty(3, 3)),
    ],
    "text and None": lambda a, b: [aten.gelu(a, approximate="tanh"), aten.clamp.Tensor(a, None, b)],
    "results that are left out": lambda a, b: aten.convolution_backward(
        a[None], b[None], b[:, :3, None], None, [1], [0], [1], False, [0], 1, [False, True, False]
    ),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_an_operator_takes_new_tensors_and_keeps_none(call, device):
    tapes = recording.tapes(lambda operands, _: call(*operands))
    for _ in range(2):
        operands = [9 * torch.randn(3, 4, device=device) for _ in range(2)]
        torch.testing.assert_close(tapes(operands, 0), call(*operands), rtol=0, atol=0, check_stride=True)
        memory = [weakref.ref(each.untyped_storage()) for each in operands]
        del operands
        assert [each() for each in memory] == [None] * 2


def test_an_operator_that_is_defined_anew_keeps_its_results_strides_and_one_that_is_gone_raises():
    def defined(function):
        library = torch.library.Library("kernelgauge_tests", "FRAGMENT")
        library.define("changing(Tensor x) -> Tensor")
        library.impl("changing", function, "CPU")
        return library

    library, x = defined(torch.neg), torch.randn(2, 3)
    tapes = recording.tapes(lambda operands, _: [torch.ops.kernelgauge_tests.changing(*operands)])
    tapes([x], 0)
    library._destroy()
    with pytest.raises(RuntimeError, match="kernelgauge_tests::changing"):
        tapes([x], 0)
    library = defined(lambda x: -x.T.contiguous().T)
    torch.testing.assert_close(tapes([x], 0), [-x], check_stride=True)
    library._destroy()


@pytest.fixture
def cuda_driver(monkeypatch):
    """Stands for CUDA's driver, and notes each launch with its first eight parameters."""

    def launch(*given):
        found.launches.append((*given[:8], b"".join(ctypes.string_at(given[9][i], 8) for i in range(8))))
        return found.error

    def writing(value):
        return lambda *given: given[-1].__setitem__(0, value) or 0

    def function(body, *kinds):
        return ctypes.CFUNCTYPE(ctypes.c_int, *kinds)(body)

    found, places = types.SimpleNamespace(launches=[], contexts=[], error=0), ctypes.POINTER(POINTER)
    found.text = ctypes.create_string_buffer(b"too many resources")
    found.cuCtxGetCurrent = writing(77)
    found.cuCtxSetCurrent = function(lambda context: found.contexts.append(context) or 0, POINTER)
    found.cuGetErrorString = function(writing(ctypes.addressof(found.text)), ctypes.c_int, places)
    found.cuLaunchKernel = function(launch, POINTER, *[ctypes.c_uint] * 7, POINTER, places, places)
    monkeypatch.setattr(driver, "_library", lambda: found)
    return found


def tuned(letters, is_static=True):
    """Returns the `run` of a tuned kernel, and what Inductor's own launcher would hand to the driver."""
    kernel, given = object.__new__(StaticallyLaunchedCudaKernel), []
    vars(kernel).update(name="triton_poi", function=5, num_warps=4, shared=256, arg_tys=letters, module=None)
    vars(kernel).update(has_global_scratch=True, has_profile_scratch=True, device_agnostic=False, _has_tensordesc=False)
    vars(kernel).update(C_impl=types.SimpleNamespace(_launch_kernel=lambda *values: given.extend(values)))
    names = {"runner": kernel.run}
    exec("def launcher(x, n, y, *rest, stream): runner(-(n // -64), 2, 1, stream, y, x, n, *rest)", names)
    names["launcher"]._is_static = is_static
    owner = types.SimpleNamespace(launchers=[names["launcher"]])
    return types.MethodType(lambda own, *values: own.launchers[0](*values, stream=0), owner), given


def played(run, count, operands):
    recorded = torch.zeros(4), torch.zeros(4)
    step, tensors = driver.step(run, (recorded[0], count, recorded[1], -(2**40), -0.5, 0.1))
    recorder = recording.Recorder(recorded, recorded[0].device)
    recorder.add(step, tensors, ())
    recorder.tape([])(list(operands))


def test_the_driver_is_handed_what_inductor_would_hand_it(cuda_driver):
    (run, given), (x, y) = tuned("OOilfd"), torch.zeros(2, 4)
    played(run, 130, (x, y))
    run(x, 130, y, -(2**40), -0.5, 0.1)
    *sizes, warps, shared, letters, values, _ = given
    numbers = [each.data_ptr() if torch.is_tensor(each) else each or 0 for each in values]
    assert letters == "OOilfdOO" and cuda_driver.contexts == [77]
    assert cuda_driver.launches == [(*sizes, 32 * warps, 1, 1, shared, struct.pack("QQi4xqf4xdQQ", *numbers))]


def test_an_empty_grid_is_not_launched_and_a_failure_is_named(cuda_driver):
    run, cuda_driver.error = tuned("OOilfd")[0], 701
    played(run, 0, torch.zeros(2, 4))
    assert not cuda_driver.launches
    with pytest.raises(RuntimeError, match="triton_poi failed to launch: too many resources"):
        played(run, 1, torch.zeros(2, 4))


@pytest.mark.parametrize(("letters", "is_static"), [("OOi", False), ("OMi", True), ("OOii", True)])
def test_a_launch_that_is_not_understood_is_left_to_python(letters, is_static):
    assert native.module() and driver.step(tuned(letters, is_static)[0], (torch.zeros(1), 1, torch.zeros(1))) is None
