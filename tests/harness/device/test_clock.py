import statistics
import time

import pytest
import torch

from harness.device import clock
from harness.device.memory import open_device


def test_the_spin_outlasts_a_slow_host_but_has_an_end():
    seconds = [clock.spin_clocks(host) / clock.CLOCKS_PER_SECOND for host in (0, 1.8e-3, 60)]
    assert seconds == pytest.approx([1e-3, 5.4e-3, 16e-3])


@pytest.mark.gpu
def test_the_hosts_time_is_not_measured():
    x, watch, times = torch.zeros(8, device=open_device()), clock.GpuClock(), []
    for _ in range(9):
        watch.start(spin=True)
        time.sleep(3e-3)
        x.add_(1)
        watch.stop()
        times.append(watch.finish())
    assert statistics.median(times) < 1
