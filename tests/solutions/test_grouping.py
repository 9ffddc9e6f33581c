"""A graph's small work shares launches, and keeps its values."""

import operator

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from solutions.graph.splice.grouping import MOST_TOGETHER, group_small_work

aten = torch.ops.aten


def groups_of(function, *inputs):
    """Returns the number of values in each group, once the grouped graph has given the same bits and strides."""
    module = make_fx(torch.func.functionalize(function), tracing_mode="fake")(*inputs)
    group_small_work(module.graph)
    module.graph.lint()
    module.recompile()
    twins = torch.utils._pytree.tree_map(torch.clone, inputs)
    torch.testing.assert_close((module(*twins), twins), (function(*inputs), inputs), rtol=0, atol=0, check_stride=True)
    calls = module.graph.find_nodes(op="call_function", target=aten._foreach_mul.Scalar)
    assert all(user.target is operator.getitem and user.users for call in calls for user in call.users)
    return [len(call.args[0]) for call in calls]


def test_the_casts_of_all_weights_come_first():
    def function(x, weights):
        for weight in weights:
            x = x @ weight.bfloat16().t()
        return x

    weights = [torch.randn(300, 300) / 17 for _ in range(MOST_TOGETHER + 3)]
    assert groups_of(function, torch.randn(2, 300).bfloat16(), weights) == [MOST_TOGETHER, 3]


def test_what_waits_for_one_call_is_joined_and_what_is_only_returned_comes_last():
    def function(x, old):
        y = x @ x
        spread = (y[:1].square() + 1).rsqrt()
        z = (y[1:2] * 2) @ (spread * old).t()
        return spread, z @ z.exp(), z * 0.5, old * 0.9 + y[:1]

    assert groups_of(function, torch.randn(4, 4), torch.randn(1, 4)) == [2, 3]


def test_nothing_is_read_after_it_has_been_written():
    def function(x, state):
        before = state * 2, state + 1
        state.add_(x @ x)
        return *before, state * 3

    assert groups_of(function, torch.randn(4, 4), torch.randn(4, 4))[0] >= 2


def test_large_tensors_are_left_to_the_compiler():
    assert groups_of(lambda x: (x.exp() @ x.sin(), x + 1, x * 2), torch.randn(300, 300)) == []
