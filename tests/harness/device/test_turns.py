import threading

from harness.device.turns import Turns


def test_timing_waits_for_checks_and_later_checks_wait_for_it(tmp_path):
    events, waiting = [], threading.Semaphore(0)
    checker, timer, latecomer = (Turns(tmp_path, waiting.release) for _ in range(3))
    checker.share()
    timer.share()

    def time():
        with timer.alone():
            events.append("timed")

    def check():
        latecomer.share()
        events.append("checked late")

    threads = [threading.Thread(target=work, daemon=True) for work in (time, check)]
    for thread in threads:
        thread.start()
        assert waiting.acquire(timeout=60)
    events.append("checked")
    del checker  # As when its process ends.
    for thread in threads:
        thread.join(60)
    assert events == ["checked", "timed", "checked late"]
