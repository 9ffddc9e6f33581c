import pytest

from harness.problem.reply import source_of

FIRST, LAST = (f"import torch\nclass ModelNew(Model):\n    version = {number}\n" for number in (1, 2))


def block(code, language="python", fence="```"):
    return f"{fence}{language}\n{code}{fence}\n"


REPLIES = {
    "the last of two": f"A draft:\n{block(FIRST)}Better:\n{block(LAST)}",
    "a usage example after it": block(LAST) + "Use it so:\n" + block("model = ModelNew()\n") + block("ls\n", "sh"),
    "a last block that was cut off": f"{block(LAST)}Or:\n```python\n{FIRST}",
    "an open fence in a thought": f"<think>\n```python\n{FIRST}</think>\n{block(LAST)}",
    "a thought that the template opened": f"Hm.\n{block(FIRST)}</think>{block(LAST)}",
    "bare code after a thought": f"<think>\n{block(FIRST)}</think>{LAST}",
    "code in the thought alone": f"<think>\n{block(LAST)}</think>\nDone.",
    "no language": f"So:\n{block(LAST, '')}",
    "tildes": block(LAST, fence="~~~"),
    "a fence after words": f"Here it is: {block(LAST)}",
    "inside a list": "1. The code:\n" + "".join(f"   {line}\n" for line in block(LAST).splitlines()),
    "Windows line ends": f"So:\n{block(LAST)}".replace("\n", "\r\n"),
}


@pytest.mark.parametrize("kind", REPLIES)
def test_the_last_complete_block_that_defines_the_model_is_taken(kind):
    assert source_of(REPLIES[kind]) == LAST


@pytest.mark.parametrize("reply", ["I cannot write that.", f"```python\n{LAST}", block("x = 1\n"), "<think>Let me see"])
def test_a_reply_may_hold_no_code(reply):
    assert source_of(reply) is None


@pytest.mark.parametrize("code", [f'"""\n{block(FIRST)}"""\n{LAST}', f"{LAST}def (", "x = 1"])
def test_python_is_left_alone_even_if_it_is_broken_or_quotes_a_block(code):
    assert source_of(code) == code
