"""Opens the device, and gives back its memory, which the judge and the runners use in turns."""

import torch

IDLE_SHARE = 0.1  # Of a GPU's memory: the most that a process keeps cached while another has its turn.


def open_device() -> torch.device:
    """Returns the device, and makes a GPU's context current for calls that go straight to the driver."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.synchronize(0)
    return torch.device("cuda", 0)


def end_turn(device: torch.device) -> bool:
    """Finishes this process's work. Returns whether it gave its cached memory back."""
    if device.type != "cuda":
        return False
    torch.cuda.synchronize(device)
    if torch.cuda.memory_reserved(device) <= IDLE_SHARE * torch.cuda.get_device_properties(device).total_memory:
        return False
    torch.cuda.empty_cache()
    return True
