"""The judge: checks and times solutions to KernelBench-format problems. `python -m harness.eval` is its command."""
