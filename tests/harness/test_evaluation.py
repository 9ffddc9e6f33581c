import pytest

import harness


def test_source_text_gives_records_with_messages_for_feedback(reference):
    solutions = [f"{reference}\nModelNew = Model", f"{reference}\nModelNew = Model\nx = y", "", "I cannot write that."]
    records = harness.evaluate(reference, solutions, timing=False)
    assert [record.reason for record in records] == ["ok", "import_error", "missing_class", "syntax_error"]
    assert records[1].message == "on import: NameError at solution_1.py line 20: name 'y' is not defined"


@pytest.mark.parametrize(
    ("solution", "options", "words"),
    [("absent.py", {}, "absent.py does not exist"), ("", {"case": "a"}, "unknown option 'case'")],
)
def test_bad_usage_raises(reference, solution, options, words):
    with pytest.raises(harness.UsageError, match=words):
        harness.evaluate(reference, solution, **options)
