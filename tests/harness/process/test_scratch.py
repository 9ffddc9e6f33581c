from harness.process import scratch


def test_an_abandoned_folder_is_removed_and_one_in_use_is_kept(write, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    abandoned, other = write(f"{scratch.PREFIX}old/1/solution.py", ""), write("other/notes.txt", "")
    with scratch.scratch_folder() as first, scratch.scratch_folder() as second:
        assert first.exists() and second.exists() and not abandoned.exists()
    assert list(tmp_path.iterdir()) == [other.parent]
