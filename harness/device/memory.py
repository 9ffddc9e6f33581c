"""Opens the device, and gives back its memory, which the judge and the runners use in turns."""

import torch

IDLE_SHARE = 0.1  # Of a GPU's memory: the most that a process keeps cached while another has its turn.
CONTEXTS_BYTES = 2 << 30  # Of a judge and a runner.


def find_device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def open_device() -> torch.device:
    """Returns the device, and makes a GPU's context current for calls that go straight to the driver."""
    if (device := find_device()).type == "cuda":
        torch.cuda.synchronize(device)
    return device


def evaluation_bytes(in_judge: int) -> int:
    """The shared buffers and the runner are each taken to need as much as the judge, which holds the oracle."""
    return CONTEXTS_BYTES + 3 * in_judge


def evaluation_share(device: torch.device) -> float:
    """Estimates, in a judge, the share of the GPU's memory that its evaluation has taken. It is 1 if that ran out."""
    if (counts := torch.cuda.memory_stats(device))["num_ooms"]:
        return 1.0
    taken = evaluation_bytes(counts["reserved_bytes.all.peak"])
    return min(taken / torch.cuda.get_device_properties(device).total_memory, 1.0)


def end_turn(device: torch.device, keep: bool = False) -> bool:
    """Finishes this process's work. Returns whether it gave its cached memory back, which it does not if `keep`."""
    if device.type != "cuda":
        return False
    torch.cuda.synchronize(device)
    idle_bytes = IDLE_SHARE * torch.cuda.get_device_properties(device).total_memory
    if keep or torch.cuda.memory_reserved(device) <= idle_bytes:
        return False
    torch.cuda.empty_cache()
    return True
