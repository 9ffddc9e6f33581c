import json
from pathlib import Path

from harness import results


def test_a_record_of_format_1_opens_whole():
    path = Path(__file__).with_name("format_1.jsonl")  # As it was released: never write it again.
    (record,) = results.read(path)
    assert record.to_dict().items() >= json.loads(path.read_text()).items()
