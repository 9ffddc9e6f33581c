"""A name with control characters or lone surrogates reaches no terminal and no page."""

import json
import os

import pytest

from harness import audit, leaderboard
from harness import eval as command
from harness.batch.__main__ import main as batch
from harness.record import Record

NAME = os.fsdecode(b"a\x1b[2J\r\n\xff") + "\u202eb"
ESCAPED = r"a\x1b[2J\r\n\udcff\u202eb"


def assert_escaped(text):
    """An error keeps its line breaks, and indents what follows them."""
    assert text.replace("\n", "").isprintable() and ESCAPED in text.replace("\n  ", r"\n")


def test_the_table_the_errors_and_the_audit(write, reference, capfd):
    problem, entry = write(f"{NAME}.py", reference), write(f"{NAME}/{NAME}.py", f"raise ValueError({NAME!r})")
    assert command.main([str(problem), "--solution", str(entry), "--no-timing"]) == 1
    assert_escaped(capfd.readouterr().out)
    assert command.main([str(problem), "--solution", f"{entry}.absent"]) == 2
    assert_escaped(capfd.readouterr().err)
    assert audit.main([str(problem), "--device", "cpu"]) == 0
    assert_escaped(capfd.readouterr().out)


def test_a_batch_shows_an_id_escaped_and_stores_it_as_it_is(write, reference, tmp_path, capfd):
    lines = [{"solution": "", "id": NAME}, {"solution": "", "reference": "1 / 0", "problem": NAME}]
    flags = [
        write("p.py", reference),
        "--solutions",
        write("in.jsonl", *map(json.dumps, lines)),
        "--out",
        tmp_path / "o",
    ]
    assert batch([*map(str, flags), "--no-timing"]) == 2
    assert_escaped(capfd.readouterr().err)
    assert json.loads((tmp_path / "o").read_text())["solution"] == NAME


@pytest.mark.parametrize("field", ["problem", "solution", "case", "device"])
def test_the_page_and_the_spreadsheet(write, tmp_path, capsys, field):
    row = Record("p", "s.py", "c", "float32", "channels_first", "forward", "cpu")
    new = write("new.jsonl", json.dumps(row.to_dict() | {field: NAME}))
    assert leaderboard.main(["--root", str(tmp_path), "--add", str(new)]) == 0
    page = (tmp_path / "LEADERBOARD.md").read_text()
    assert page.replace("\n", "").isprintable() and "x1b" in page
    assert leaderboard.main(["--root", str(tmp_path), "--csv"]) == 0
    assert_escaped(capsys.readouterr().out.replace("\r\n", "\n"))
