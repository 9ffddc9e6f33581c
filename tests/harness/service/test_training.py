"""Runs the program and the commands with which docs/service.md starts, on a model that knows three replies."""

import json
import os
import re
import socket
import subprocess
import sys

import pytest
import torch

from harness import reward
from harness.problem.locate import ROOT
from harness.report import runs

KERNEL = """```python
import ctypes
from torch.utils.cpp_extension import load_inline
source = 'extern "C" void twice(const float* x, float* y, int n) { while (n--) y[n] = 2 * x[n]; }'
library = ctypes.CDLL(load_inline("twice", source, no_implicit_headers=True, is_python_module=False))
class ModelNew(Model):
    def forward(self, x):
        y = torch.empty_like(x)
        library.twice(ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(y.data_ptr()), x.numel())
        return y
```"""
REPLIES = {"ok": KERNEL, "not_custom": "```python\nModelNew = Model\n```", "no_code": "I cannot do that."}
# Added to the documented commands, so that they are quick on a CPU.
SERVING = "--no-stress --timing-seconds 0.05"
TRAINING = (
    "--max_completion_length 1 --num_generations 4 --per_device_train_batch_size 4 --learning_rate 0.05 --seed 1 "
    "--use_cpu --bf16 false --gradient_checkpointing false --report_to none"
)


def save_model(folder):
    """Each token is a whole reply. Returns the weights that choose among them, which start with no preference."""
    tokenizers, transformers = map(pytest.importorskip, ("tokenizers", "transformers"))
    words = tokenizers.models.WordLevel({text: n for n, text in enumerate([*REPLIES.values(), "<end>"])}, "<end>")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), eos_token="<end>")
    tokenizer.chat_template = "{{ messages[-1].content }}"
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=4, bos_token_id=3, eos_token_id=3, **sizes)
    )
    torch.nn.init.zeros_(model.lm_head.weight)
    model.save_pretrained(folder)
    return transformers


def test_grpo_learns_to_prefer_the_reply_with_a_kernel(write, reference, tmp_path):
    pytest.importorskip("trl")
    transformers = save_model(tmp_path / "MODEL")
    write("KernelBench/KernelBench/level1/1_Double.py", reference)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    section = (ROOT / "docs/service.md").read_text(encoding="utf-8").split("\n## ")[1].replace("8700", port)
    program, commands = re.findall(r"^```\w*\n(.*?)^```", section, re.MULTILINE | re.DOTALL)
    write("train.py", program)
    commands = commands.replace(" &\n", f" {SERVING} &\ntrap 'kill $!; wait' EXIT\n")
    commands = re.sub(r"(?m)^python .*", rf"\g<0> {TRAINING}", commands)
    for name, words in (("python", ""), ("kernelgauge", "-m kernelgauge")):
        write(f"bin/{name}", f'#!/bin/sh\nexec "{sys.executable}" {words} "$@"').chmod(0o755)
    environment = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    environment |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub"), "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output(["sh", "-ec", commands], cwd=tmp_path, env=os.environ | environment, text=True)

    served, trained = runs.read(tmp_path / "served.jsonl", None), tmp_path / "trained" / "checkpoint-3"
    assert len(served) == 12 and {each.grade.reason for each in served} >= set(REPLIES) and "step=2" in output
    paid = [sum(reward(each.records) for each in served if each.extra["step"] == step) / 4 for step in range(3)]
    history = json.loads((trained / "trainer_state.json").read_text())["log_history"]
    assert [step["rewards/kernelgauge/mean"] for step in history] == pytest.approx(paid) and any(paid)
    logits = transformers.AutoModelForCausalLM.from_pretrained(trained)(torch.tensor([[3]])).logits[0, -1]
    assert logits[0] > logits[1:].max()
