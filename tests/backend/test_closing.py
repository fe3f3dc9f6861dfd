"""One thread may close a group, as `abort()` does, while another is still making calls on it."""

import threading

from rankwise.backend.sequencer import Sequencer
from rankwise.threads import ThreadPool

SECONDS = 30  # only a hang takes so long


def test_a_call_during_close_runs_and_close_returns():
    sequencer, started, release, ran = Sequencer(list), threading.Event(), threading.Event(), []
    sequencer.submit(lambda *_: (started.set(), release.wait()), None, [], [], [])
    started.wait()
    closer = threading.Thread(target=sequencer.close, daemon=True)
    closer.start()
    while sequencer._wake.empty():  # until the busy thread has been told to stop
        closer.join(0.001)
    late = sequencer.submit(lambda *_: ran.append("during"), None, [], [], [])
    release.set()
    closer.join(SECONDS)
    assert not closer.is_alive() and late.done
    assert sequencer.submit(lambda *_: ran.append("after"), None, [], [], []).done
    assert ran == ["during", "after"]


def test_a_job_after_close_still_runs():
    pool = ThreadPool("test")
    for _ in range(2):
        pool.run((ran := threading.Event()).set)
        assert ran.wait(SECONDS)
        pool.close()
