"""Two processes train one fused model under DDP and FSDP2, and get the gradients of eager PyTorch."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import solutions
from harness.build.journal import JOURNAL
from tests.solutions.small_models import assert_alike
from tests.solutions.test_chains import Block
from tests.solutions.test_training import unit


def in_buckets(model):
    """Each parameter gets a bucket of its own, so that Dynamo cuts the graph between the layers."""
    return DistributedDataParallel(model, bucket_cap_mb=1e-6)


def sharded(model):
    for part in (*model, model):
        fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
    return model


def gradients(model, x):
    model.zero_grad()
    model(x).square().mean().backward()
    return [getattr(each.grad, "full_tensor", each.grad.clone)() for each in model.parameters()]


def train(rank, folder):
    JOURNAL.supervised, dist._DEFAULT_FIRST_BUCKET_BYTES = True, 1
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    plain = nn.Sequential(*(Block(lambda layers, x: layers(x), unit()) for _ in range(2)))
    images, reports = torch.randn(2, 2, 2, 8, 6, 8)[rank], []
    for wrap in (in_buckets, sharded):
        ours, theirs = wrap(inner := solutions.fuse(copy.deepcopy(plain))), wrap(copy.deepcopy(plain))
        for x in images:
            torch.testing.assert_close(gradients(ours, x), gradients(theirs, x), rtol=1e-2, atol=1e-4)
        reports.append(solutions.report(inner))
        with torch.no_grad():
            assert_alike(ours(x), theirs(x))
    assert reports[0].startswith("2 of 2 convolutions and 3 of their 3 backward passes run our kernels.")
    assert all(f"\n{layer}.layers.0.0 (weights' gradient)" in reports[0] for layer in (0, 1))
    assert "(input's gradient)" in reports[1] and "convolution_backward became" in reports[1]
    summed = solutions.fuse(Block(lambda layers, x: layers(x) + all_reduce(x, "sum", dist.group.WORLD), unit()))
    assert_alike(summed(x), summed.layers[0](x) + all_reduce(x, "sum", dist.group.WORLD))
    assert "left to PyTorch (it needs the gradient of a graph with all_reduce" in solutions.report(summed)
    dist.destroy_process_group()


def test_ddp_and_fsdp(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train, (tmp_path,), 2)


def train_with_shared_statistics(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    plain = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(unit(), unit())).cuda()
    ours, theirs = map(DistributedDataParallel, (solutions.fuse(copy.deepcopy(plain)), plain))
    for x in torch.randn(2, 2, 2, 8, 6, 8, device="cuda")[rank] + rank:
        torch.testing.assert_close(gradients(ours, x), gradients(theirs, x), rtol=1e-3, atol=1e-5)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    dist.destroy_process_group()


@pytest.mark.gpu
def test_sync_batch_norm(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train_with_shared_statistics, (tmp_path,), 2)
