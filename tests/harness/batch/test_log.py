import contextlib

import pytest

from harness.batch.log import Log
from harness.errors import UsageError
from harness.record import Record

ROW = Record("p", "s", "a", "float32", "channels_first", "forward", "cpu")


def keys(path, *more):
    with contextlib.closing(Log(path)) as log:
        found = [key for key, _ in log.finished()]
        for key in more:
            log.append(key, [ROW, ROW])
    return found


def test_a_write_cut_at_any_byte_loses_only_its_own_solution(tmp_path):
    keys(path := tmp_path / "out.jsonl", "first", "second")
    whole = path.read_bytes()
    for length in range(whole.index(b"\n", len(whole) // 2 - 2) + 1, len(whole), 7):
        path.write_bytes(whole[:length])
        assert keys(path, "second") == ["first"]
        assert path.read_bytes() == whole


@pytest.mark.parametrize("text", ["my notes", '{"solution": ""}\n', ROW.to_json() + "\n", ROW.to_json()])
def test_another_kind_of_file_is_refused_and_kept(text, tmp_path):
    (path := tmp_path / "out.jsonl").write_text(text)
    with pytest.raises(UsageError, match="line 1"):
        keys(path)
    assert path.read_text() == text


def test_two_runs_cannot_share_a_file(tmp_path):
    with contextlib.closing(Log(tmp_path / "out")), pytest.raises(UsageError, match="another run"):
        Log(tmp_path / "out")
