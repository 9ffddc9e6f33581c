import json
from importlib.util import find_spec
from pathlib import Path

import pytest

import harness
from harness.problem.languages import LANGUAGES
from harness.problem.reply import source_of
from harness.problem.source import source_hash
from harness.prompting import command
from harness.record import KernelTime, Record

GPU = {"gpu": "NVIDIA H100"}
ROW = Record("p", "s.py", "wide", "float32", "channels_first", "forward", "NVIDIA A100")


@pytest.mark.parametrize("language", LANGUAGES)
def test_the_worked_example_is_a_right_solution_to_its_model(language, device):
    is_installed = language == "cuda" or find_spec(LANGUAGES[language].module.partition(".")[0])
    runs = is_installed and (device == "cuda" or language in ("cuda", "triton"))
    text = harness.prompt("problems/conv1d", language=language, **GPU)
    model = (Path(command.__file__).parent / "example.md").read_text().split("```")[1].removeprefix("python")
    assert model in text
    (record,) = harness.evaluate(model, source_of(text), device=device, timing=False, require_custom=True)
    assert record.reason == ("ok" if runs else "needs_gpu" if device == "cpu" else "no_toolchain"), record.message


def test_the_rules_follow_the_options(reference):
    usual = harness.prompt(reference, **GPU)
    strict = harness.prompt(reference, kernelbench=True, backward=True, require_custom=True, stress=False, **GPU)
    assert "smaller sizes" in harness.prompt(reference, shrink=True, **GPU) and "smaller sizes" not in usual
    assert reference.strip() in usual and "NVIDIA H100" in usual
    for words in ("train mode", "Gradients", "at least half"):
        assert words in strict and words not in usual
    assert "other signs" in usual and "other signs" not in strict


def test_the_next_turn_has_the_code_without_the_reasoning_and_the_first_failure(reference):
    failed = ROW.to_dict() | {"status": "incorrect", "reason": "mismatch", "message": "off by 3", "output": "```\x1b"}
    text = harness.prompt(reference, "<think>secret</think>\n```python\nModelNew = 41\n```", [ROW, failed])
    assert "secret" not in text and "ModelNew = 41" in text and "NVIDIA A100" in text
    assert "off by 3" in text and "````text\n```\\x1b\n````" in text


def test_the_next_turn_after_a_right_solution_has_its_times(reference):
    times = {"time_ms": 0.5, "eager_ms": 1.0, "speedup": 2.0, "floor_ms": 0.125}
    record = Record(*"pscdlpd", **times, kernels=[KernelTime("filter_rows", 1, 0.4, True)])
    text = harness.prompt(reference, {"model.py": "ModelNew = 41", "k.cu": "// Kernel."}, record)
    assert all(words in text for words in ("2.00x", "0.125 ms", "filter_rows", "```cpp\n// Kernel.", "faster"))


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"language": "rust"}, "unknown language"),
        ({"record": ROW}, "both"),
        ({"solution": "x = 1\n", "record": {"status": "correct"}}, "must be a Record"),
        ({"solution": "absent.py", "record": ROW}, "does not exist"),
        ({"colour": 1}, "unknown option"),
    ],
)
def test_bad_usage_is_named(keywords, words, reference):
    with pytest.raises(harness.UsageError, match=words):
        harness.prompt(reference, **keywords, **GPU)


def test_the_command_finds_the_record_of_a_solution(write, reference, capsys):
    solution = write("s.py", "ModelNew = 41")
    rows = ({"source_hash": each, "status": "timeout", "message": each} for each in (source_hash(solution), "other"))
    records = write("records.jsonl", *(json.dumps(ROW.to_dict() | row) for row in rows))
    flags = [*map(str, (write("p.py", reference), "--solution", solution, "--records", records))]
    assert command.main(flags) == 0 and source_hash(solution) in capsys.readouterr().out
    write("s.py", "ModelNew = 42")
    assert command.main(flags) == 2 and "no record" in capsys.readouterr().err
