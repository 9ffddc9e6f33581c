"""Solutions a minute, with nothing cached: `harness.batch` against `harness.eval`, or `serve` with many clients.

python -m benchmarks.batch_rate [--solutions 32] [--language cuda] [--serial 32] [--no-sandbox] [--ray ADDRESS]
python -m benchmarks.batch_rate --clients 64 [--solutions 32] [--no-code N] [--kill-every SECONDS]

The CUDA solutions are in the usual style, with torch's headers in both sources. Each solution needs its own build,
except those that only call PyTorch. The rate after the first verdict leaves out what a batch does once: precompiling
headers and timing the baselines. It also leaves out the builds that ended meanwhile, so it is the most that a long
batch can reach. A client sends its next reply when it has the verdict on its last.
"""

import argparse
import contextlib
import os
import queue
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from harness import Grader, UsageError
from harness.cli.command import count
from harness.scoring import results

REFERENCE = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.avg_pool1d(x, 2)

def get_inputs():
    return [torch.randn(64, 64, 4096 if torch.cuda.is_available() else 16)]

def get_init_inputs():
    return []
"""
KERNEL = """
__global__ void pairs(const float* x, float* y, int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) y[i] = (x[2 * i] + x[2 * i + 1]) / 2;
}

torch::Tensor pool(torch::Tensor x) {
  auto y = torch::empty({x.size(0), x.size(1), x.size(2) / 2}, x.options());
  pairs<<<y.numel() / THREADS + 1, THREADS>>>(x.data_ptr<float>(), y.data_ptr<float>(), y.numel());
  return y;
}
"""
CUDA = """
import torch
from torch.utils.cpp_extension import load_inline

extension = load_inline("pool", "torch::Tensor pool(torch::Tensor x);", {kernel!r}, functions=["pool"])

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return extension.pool(x)
"""
TRITON = """
import torch
import triton
import triton.language as tl

@triton.jit
def pairs_{index}(x, y, count, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, (tl.load(x + 2 * i, i < count) + tl.load(x + 2 * i + 1, i < count)) / 2, i < count)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = x.new_empty(x.shape[0], x.shape[1], x.shape[2] // 2)
        pairs_{index}[(triton.cdiv(y.numel(), 1024),)](x, y, y.numel(), BLOCK=1024)
        return y
"""
PYTORCH = """
import torch

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return (x[..., ::2] + x[..., 1::2]) / 2
"""
LANGUAGES = {"cuda": CUDA, "triton": TRITON, "pytorch": PYTORCH}
NO_CODE = "<think>\n" + "Each thread could take one pair of elements, but then the loads would overlap.\n" * 100
WARM_REPLIES = 200


def minutes(cache: Path, out: Path, *command: object) -> tuple[float, float]:
    """Returns the time that a command takes, and the time until it has written to `out`."""
    environment = os.environ | {"KERNELGAUGE_CACHE": str(cache)}
    words, began = [sys.executable, "-m", *map(str, command)], time.monotonic()
    with subprocess.Popen(words, env=environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not (out.exists() and out.stat().st_size):
            time.sleep(0.05)
        first = time.monotonic()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, words)
    return (time.monotonic() - began) / 60, (first - began) / 60


def by_batch(problem: Path, sources: Sequence[str], flags: Sequence[str], serial: int) -> None:
    (folder := problem.with_name("run")).mkdir()
    files, out = [folder / f"{index}.py" for index in range(len(sources))], problem.with_name("out.jsonl")
    for file, source in zip(files, sources, strict=True):
        file.write_text(source)
    whole, first = minutes(
        problem.with_name("a"), out, "harness.batch", problem, "--solutions", folder, "--out", out, *flags
    )
    batch, records = len(files) / whole, results.read(out)
    correct = sum(record.status == "correct" for record in records)
    print(f"{records[0].device}, {len(os.sched_getaffinity(0))} cores")
    print(f"harness.batch: {batch:.2f} a minute over {len(files)} solutions, {correct} correct")
    later = (len(files) - 1) / (whole - first)
    print(f"  the first verdict after {first * 60:.0f} s, and then {later:.2f} a minute", flush=True)
    if some := [f"--solution={file}" for file in files[:serial]]:
        alone = len(some) / minutes(problem.with_name("b"), out, "harness.eval", problem, *some)[0]
        print(f"harness.eval: {alone:.2f} a minute over {len(some)} solutions\nratio: {batch / alone:.1f}x")


@contextlib.contextmanager
def serving(problem: Path, out: Path, flags: Sequence[str]) -> Iterator[tuple[psutil.Process, str]]:
    words = [sys.executable, "-m", "kernelgauge", "serve", str(problem), "--port=0", f"--out={out}", *flags]
    environment = os.environ | {"KERNELGAUGE_CACHE": str(problem.with_name("a"))}
    with subprocess.Popen(words, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not (process.stdout and (line := process.stdout.readline())):
                raise subprocess.CalledProcessError(process.wait(), words)
            yield psutil.Process(process.pid), line.split()[-1]
        finally:
            process.terminate()


@contextlib.contextmanager
def killing(service: psutil.Process, seconds: float | None) -> Iterator[list[int]]:
    """Kills one of the service's Python processes so often, be it a runner, a judge, a keeper or their server.

    The server is spared while it has no worker. Killed at each start, it could never finish importing torch.
    """
    killed, stop = list[int](), threading.Event()

    def kill() -> None:
        while not stop.wait(seconds):
            with contextlib.suppress(psutil.Error):
                workers = [each for each in service.children(recursive=True) if "python" in each.name()]
                if len(workers) > 1:
                    (worker := random.choice(workers)).kill()
                    killed.append(worker.pid)

    (thread := threading.Thread(target=kill)).start()
    try:
        yield killed
    finally:
        stop.set()
        thread.join()


def ask(grader: Grader, reply: str) -> tuple[str, float]:
    """Returns the reason of the verdict, or the error, and the milliseconds that it took."""
    began = time.monotonic()
    try:
        reason = grader.submit("pool", reply).result()[0].reason
    except UsageError as error:
        reason = f"no verdict ({error})"
    return reason, (time.monotonic() - began) * 1000


def spread(times: Sequence[float]) -> str:
    return (
        f"a median of {statistics.median(times):.1f} ms, and 99% within {sorted(times)[len(times) * 99 // 100]:.1f} ms"
    )


def by_service(problem: Path, replies: list[str], flags: Sequence[str], clients: int, kill_every: float | None) -> None:
    out, began = problem.with_name("out.jsonl"), time.monotonic()
    idle, answers, held = queue.SimpleQueue[Grader](), list[tuple[str, float]](), list[str]()
    random.Random(0).shuffle(replies)

    def send(reply: str) -> tuple[str, float]:
        answer = ask(grader := idle.get(), reply)
        idle.put(grader)
        return answer

    with serving(problem, out, flags) as (service, url), contextlib.ExitStack() as graders:
        for _ in range(clients):
            idle.put(graders.enter_context(Grader(url=url)))
        with killing(service, kill_every) as killed, ThreadPoolExecutor(clients) as pool:
            for answer in pool.map(send, replies):
                answers.append(answer)
                if len(answers) % max(len(replies) // 10, 1) == 0:
                    held.append(f"{service.memory_info().rss / 1e6:.0f}")
        rate, records = len(replies) / (time.monotonic() - began) * 60, results.read(out)
        warm = [send(NO_CODE)[1] for _ in range(WARM_REPLIES)]
    print(f"{records[0].device}, {len(os.sched_getaffinity(0))} cores")
    print(f"kernelgauge serve: {rate:.2f} a minute over {len(replies)} replies from {clients} client(s)")
    print(f"  reasons: {dict(Counter(reason for reason, _ in answers))}")
    stored = len({record.solution for record in records})
    print(f"  {len(killed)} worker(s) killed, {len(replies) - stored} lost, {len(records) - stored} graded twice")
    print(f"  the service's MB after each tenth: {' '.join(held)}")
    if loaded := [ms for reason, ms in answers if reason == "no_code"]:
        print(f"  a reply with no code, among these: {spread(loaded)}")
    print(f"  a reply with no code, alone afterwards: {spread(warm)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--solutions", type=count, default=32, metavar="N")
    add("--language", choices=LANGUAGES, default="cuda")
    add("--serial", type=int, default=32, choices=range(1001), metavar="N", help="for harness.eval")
    add("--no-sandbox", action="store_true", help="leave the batch's solutions unconfined")
    add("--no-timing", action="store_true", help="only check the solutions")
    add("--ray", metavar="ADDRESS|local", help="grade on a Ray cluster")
    add("--clients", type=count, metavar="N", help="grade by a service, with so many clients at once")
    add("--no-code", type=count, default=0, metavar="N", help="mix so many replies with no code into the clients'")
    add("--kill-every", type=float, metavar="SECONDS", help="kill one of the service's workers so often")
    arguments = parser.parse_args()
    if not arguments.clients and (arguments.no_code or arguments.kill_every):
        parser.error("--no-code and --kill-every need --clients")
    if arguments.language == "cuda" and arguments.solutions > 1000:
        parser.error("there are only 1000 different CUDA solutions")
    sources = [
        LANGUAGES[arguments.language].format(index=index, kernel=KERNEL.replace("THREADS", str(1024 - index)))
        for index in range(arguments.solutions)
    ]
    flags = ["--no-sandbox"] * arguments.no_sandbox + ["--no-timing"] * arguments.no_timing
    flags += [f"--ray={arguments.ray}"] if arguments.ray else []
    with tempfile.TemporaryDirectory() as folder:
        (problem := Path(folder, "pool.py")).write_text(REFERENCE)
        if arguments.clients:
            by_service(problem, sources + [NO_CODE] * arguments.no_code, flags, arguments.clients, arguments.kill_every)
        else:
            by_batch(problem, sources, flags, arguments.serial)


if __name__ == "__main__":
    main()
