import gc
import signal

import pytest

from slotviz.engine.pacer import Pacer, collections_postponed


def test_readings_delay_a_frame_but_not_without_end():
    pacer = Pacer(None, 0.01)
    pacer.framed(0.001)
    for _ in range(12):
        pacer.took_reading(0.02)
    pacer.trained = 7.0
    assert not pacer.frame_due(0, 0)
    pacer.trained = 9.0
    assert pacer.frame_due(0, 0)


def test_the_cost_includes_what_each_call_is_estimated_to_add():
    pacer = Pacer(None, 0.01)
    pacer.call_cost = 0.001
    for call in range(1, 101):
        pacer.call_started(call * 0.1)
        pacer.call_ended(call * 0.1 + 0.1)
    assert pacer.cost == pytest.approx(0.01)


@pytest.mark.parametrize("switch", [gc.disable, gc.enable])
def test_garbage_collection_is_left_as_it_was_found(switch):
    switch()
    with pytest.raises(KeyboardInterrupt):
        collections_postponed(lambda: signal.default_int_handler(signal.SIGINT, None))
    was_left_on = gc.isenabled()
    gc.enable()
    assert was_left_on == (switch is gc.enable)


@pytest.mark.parametrize(("seconds", "calls"), [(0.1, [8, 64, 512]), (1.0, [])])
def test_cheap_frames_come_early_once_in_a_run(seconds, calls):
    pacer = Pacer(None, 0.01)
    pacer.framed(seconds)
    two_fits = [*range(1, 1000), *range(1, 1000)]
    assert [call for call in two_fits if pacer.claim_early_frame(call)] == calls


@pytest.mark.parametrize(("is_recorded", "is_due"), [(False, True), (True, False)])
def test_quick_frames_also_pay_for_being_written(is_recorded, is_due):
    pacer = Pacer(None, 0.01, is_recorded)
    pacer.took_quick_frame(0.001)
    pacer.call_started(10.0)
    pacer.call_ended(10.5)
    assert pacer.quick_frame_due() == is_due


def trained_for(pacer, seconds):
    pacer.stop_clock()
    pacer.call_started(1.0)
    pacer.call_ended(1.0 + seconds)


def test_work_that_cannot_wait_slows_the_rest_until_the_budget_has_paid_for_it():
    pacer = Pacer(None, 0.01)
    pacer.worked(0.02)  # What is saved up covers it.
    assert pacer.thrift == 1
    pacer.worked(60)  # However long one stall was, it is not held against the run for ever.
    pacer.framed(0.002)  # A fifth of the budget pays for it in a second.
    trained_for(pacer, 2)
    assert not pacer.frame_due(0, 0)
    trained_for(pacer, 6)
    assert pacer.frame_due(0, 0)
    assert pacer.thrift == 1


@pytest.mark.parametrize("forced", [0, 0.002, 0.003])
def test_paced_and_forced_work_together_stay_within_the_budget(forced):
    """`forced` is the work in each second that no pacing can put off."""
    pacer, quick_frames = Pacer(None, 0.01), 0
    for _ in range(6000):
        trained_for(pacer, 0.1)
        pacer.worked(forced / 10)
        for is_due, took, seconds in (
            (pacer.drain_due(), pacer.drained, 0.001),
            (pacer.frame_due(0, 0), pacer.framed, 0.008),
            (is_quick := pacer.quick_frame_due(), pacer.took_quick_frame, 0.002),
        ):
            if is_due:
                took(seconds)
                pacer.worked(seconds)
        quick_frames += is_quick
    assert pacer.cost < 0.008
    assert quick_frames > pacer.trained


def test_full_frames_that_stand_in_for_quick_ones_keep_that_pace_in_debt():
    pacer = Pacer(None, 0.01)
    pacer.worked(60)
    for _ in range(3):
        pacer.took_quick_frame(0.009)
    pacer.framed(0.01)
    trained_for(pacer, 3)  # A third of the budget has paid for one.
    assert (pacer.frame_due(0, 0), pacer.quick_frame_due()) == (True, False)


def test_a_small_model_keeps_its_quick_frames_when_one_full_frame_was_nearly_as_quick():
    pacer = Pacer(None, 0.01)
    pacer.framed(0.003)
    for _ in range(3):
        pacer.took_quick_frame(0.002)
    trained_for(pacer, 0.6)
    assert pacer.quick_frame_due()
