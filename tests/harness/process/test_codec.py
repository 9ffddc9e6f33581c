import json

import pytest

from harness.judge.messages import End, Judged
from harness.process import codec
from harness.record import KernelTime, Record, Samples
from harness.runner.replies import Called, Failed, OutputSlot

CALLED = Called([OutputSlot(512, (2, 3), (3, 1), "torch.float32"), None], 1.0, 0.5, None, [], None, [], False, None)


def test_a_message_comes_back_with_its_types():
    record = Record(*"pscdlpd", kernels=[KernelTime("k", 1, 0.5, True)], gpu={"multiprocessors": 132})
    for message in (CALLED, Judged(record, Samples([1.0], baselines={"eager": [2.0]})), End()):
        assert codec.decode(codec.encode(message).encode(), End | Called | Judged) == message


@pytest.mark.parametrize(
    "change",
    [{"time_ms": "1"}, {"time_ms": True}, {"time_ms": float("nan")}, {"outputs": [{}]}, {"kernels": 3}, {"more": 1}],
)
def test_a_field_of_another_type_is_refused(change):
    fields = json.loads(codec.encode(CALLED))["Called"] | change
    with pytest.raises(ValueError):
        codec.decode(json.dumps({"Called": fields}).encode(), Called | Failed)


@pytest.mark.parametrize(
    "payload",
    [b"]", b"[" * 99999, b'{"Called": {}}', b'{"Failed": {"status": "correct", "reason": "ok", "message": ""}}'],
    ids=["not_json", "deep", "no_fields", "own_verdict"],
)
def test_a_malformed_reply_is_the_solutions_fault(judge_forward, payload):
    body = f"""
    import gc
    from harness.process.channel import Parent, frame
    next(each for each in gc.get_objects() if type(each) is Parent)._send(frame({payload!r}))
    return self.conv(x)
    """
    assert judge_forward(body).reason == "bad_reply"
