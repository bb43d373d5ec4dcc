from threading import Barrier, Event

import jax.numpy as jnp
import pytest

from gpssm_ppl.numerics.progress import listening, report
from gpssm_ppl.numerics.threads import in_threads


def test_items_run_together_in_float64_and_report_to_the_callers_listener():
    both, heard = Barrier(2, timeout=30), []

    def work(item):
        both.wait()
        report(str(item))
        return item, jnp.zeros(1).dtype.name

    with listening(heard.append):
        assert in_threads(work, [3, 4], 2) == [(3, "float64"), (4, "float64")]
    assert sorted(heard) == ["3", "4"]


def test_one_failure_stops_the_others():
    began, never, finished = Event(), Event(), []

    def work(item):
        if item == 0:
            began.wait(30)
            raise ValueError("no luck")
        began.set()
        for _ in range(3000):
            report("working")
            never.wait(0.01)
        finished.append(item)

    with pytest.raises(ValueError, match="no luck"):
        in_threads(work, range(4), 2)
    assert not finished
