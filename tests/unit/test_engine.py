"""The engine on a NumPy source, with interrupts and other threads at chosen moments."""

import gc
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import FrozenInstanceError

import numpy as np
import pytest

from slotviz import SlotvizError, StopTraining
from slotviz.analysis.diagnoser import Diagnoser
from slotviz.core.series import STEP_SIZE, SeriesKey
from slotviz.engine import summarising
from slotviz.engine.pacer import Pacer
from slotviz.history.changes import Chunk, Marked, PointsAdded
from slotviz.numerics.summary import MAX
from slotviz.view import service
from slotviz.view.providers.live import LiveProvider
from tests.interrupts import interrupt_at, lines_of
from tests.unit.toy import LOSS, MOMENTUM, RATE, WEIGHT, Toy, watched


def elsewhere(work):
    """Runs on another thread, while this one stands still."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result(10)


def on_read(toy, action):
    """Acts once, the next time that slotviz reads the model."""

    def read(keys):
        del toy.read
        action()
        return toy.read(keys)

    toy.read = read


def view(engine, *presses):
    """At each pause with no order left, presses the next few buttons. Gives the steps it saw."""
    waiting, seen = list(presses), []

    def look():
        controls = engine.halting.controls()
        if controls.halt and not controls.pending:
            seen.append(engine.state.step)
            for order in waiting.pop(0).split():
                elsewhere(lambda order=order: engine.halting.order(order))

    engine.halting.view = "answers"
    engine.on_progress.append(look)
    return seen


def assert_whole(toy, engine):
    assert elsewhere(engine.catch_up)
    state, (_, rates, losses) = engine.state, np.array(toy.log).T
    assert (len(state.segments), state.step, dict(state.notices)) == (1, toy.counter, {})
    assert state.points(RATE)["value"].tolist() == rates.tolist()
    assert state.points(LOSS)["position"].tolist() == list(range(toy.counter))
    np.testing.assert_array_equal(state.points(LOSS)["value"], losses)
    assert gc.isenabled()


def test_series_frames_and_the_derived_gradient_follow_the_toy():
    toy, step, engine = watched(every=2)
    twin = Toy()
    for _ in range(3):
        twin.update()
    step(4)
    assert_whole(toy, engine)
    frames = engine.state.frames.all
    assert [frame.position for frame in frames if frame.position != 1] == [0, 2, 4]
    gradient = frames[-1].summary(("w", "derived/gradient")).tile.low
    np.testing.assert_allclose(gradient, twin.tensors[WEIGHT])


@pytest.mark.slow
@pytest.mark.parametrize(
    "fails", [pytest.param(False, marks=pytest.mark.thorough), True], ids=["healthy", "turning NaN"]
)
def test_after_an_interrupt_at_any_line_the_run_goes_on_whole(fails):
    def prepared():
        toy, step, engine = watched(every=1)
        engine.halting.add(lambda: False, "stop")
        step(2)
        toy.rate = np.inf if fails else toy.rate
        return toy, step, engine

    with np.errstate(all="ignore"):
        places = lines_of(prepared()[1], ["engine", "history", "core", "analysis", "sources"])
        reached = 0
        for place in places:
            toy, step, engine = prepared()
            reached += interrupt_at(place, step)
            toy.rate = np.inf if fails else toy.rate
            engine.halting.add(toy.counter + 2, "stop")
            with pytest.raises(StopTraining):
                step(3)
            assert_whole(toy, engine)
            assert [f.position for f in engine.state.frames.all] == [*range(toy.counter + 1)], place
            found = [(f.kind, f.step) for f in engine.state.findings]
            assert found == [("nonfinite", 2)] * fails, place
    assert reached > 0.95 * len(places) > 400


def test_after_an_interrupt_at_any_line_of_a_pause_later_breakpoints_fire():
    def prepared():
        toy, step, engine = watched()
        view(engine, "resume", "resume")
        engine.halting.add(1, "pause")
        return toy, step, engine

    for place in lines_of(prepared()[1], ["engine/gate", "engine/halting", "engine/breakpoints"]):
        toy, step, engine = prepared()
        interrupt_at(place, step)
        assert engine.halting.controls().halt is None, place
        engine.halting.add(toy.counter + 2, "stop")
        with pytest.raises(StopTraining):
            step(3)
        assert_whole(toy, engine)


def test_a_job_from_another_thread_waits_for_the_call_and_sees_one_step():
    toy, step, engine = watched()
    futures = []

    def ask():
        futures.append(elsewhere(lambda: engine.submit(lambda: toy.tensors[WEIGHT].copy())))
        assert not futures[0].done()
        assert not elsewhere(engine.catch_up)

    step(midway=ask)
    np.testing.assert_array_equal(futures[0].result(0), toy.tensors[WEIGHT])


def test_a_call_waits_for_the_job_that_is_running():
    toy, step, engine = watched()
    trainer = threading.Thread(target=step)

    def job():
        trainer.start()
        trainer.join(0.05)
        return toy.counter

    assert engine.submit(job).result(0) == 0
    trainer.join()
    assert toy.counter == 1


def test_a_job_that_arrives_during_other_work_is_not_left_waiting():
    toy, _, engine = watched()
    futures = []
    on_read(toy, lambda: futures.append(elsewhere(lambda: engine.submit(lambda: 7))))
    engine.catch_up(frame=True)
    assert futures[0].result(0) == 7


def test_user_code_that_reads_the_run_from_within_slotviz_own_work_does_not_hang(monkeypatch):
    monkeypatch.setattr("slotviz.engine.gate.PATIENCE", 0.01)
    toy, step, engine = watched(every=1)
    answers = []
    on_read(toy, lambda: answers.extend([engine.catch_up(), elsewhere(engine.catch_up)]))
    step()
    assert answers == [False, False]
    assert_whole(toy, engine)


def test_a_jobs_error_goes_to_its_submitter():
    _, step, engine = watched()
    futures = []
    step(midway=lambda: futures.append(engine.submit(lambda: 1 / 0)))
    assert isinstance(futures[0].exception(0), ZeroDivisionError)


@pytest.mark.parametrize("live", [False, True])
def test_a_request_that_fails_unexpectedly_gets_a_reply(live, monkeypatch):
    _, step, engine = watched()
    replies, request = [], {"kind": "inspection", "id": "a", "variable": "w", "live": live}
    monkeypatch.setattr("slotviz.view.replies.inspection", lambda *_: 1 / 0)
    step(midway=lambda: service.answer(LiveProvider(engine), request, replies.append))
    assert [(each.id, "ZeroDivisionError" in each.error) for each in replies] == [("a", True)]


@pytest.mark.parametrize(("is_eager", "turns"), [(True, 40), (False, 10)])
def test_a_view_gets_frequent_turns_only_while_it_is_eager(is_eager, turns, monkeypatch):
    _, step, engine = watched()
    step()
    now, served = [int(engine._served_at) + 2], []
    monkeypatch.setattr("slotviz.engine.engine.perf_counter", lambda: now[0])
    monkeypatch.setattr(engine._collector, "count_call", lambda: False)  # A drain brings a turn.
    engine.on_progress.append(lambda: served.append(now[0]) or is_eager)
    for _ in range(80):
        now[0] += 1 / 16  # A float holds it exactly, so no rounding moves a turn.
        step()
    assert len(served) == turns


def test_a_view_that_is_left_open_rests_twice_as_long(monkeypatch):
    _, _, engine = watched()
    monkeypatch.setattr(service, "thread_time", itertools.count(0, 0.001).__next__)
    replies, request = [], {"kind": "timeline", "id": "a", "variable": "w"}
    for is_in_use in (True, False):
        service.answer(LiveProvider(engine), request, replies.append, is_in_use)
    assert [each.rest for each in replies] == pytest.approx([1, 2])


def test_each_fit_of_a_loop_has_its_first_call_read_even_in_debt(monkeypatch):
    monkeypatch.setattr(Pacer, "is_in_debt", True)
    monkeypatch.setattr(Pacer, "frame_due", lambda *_: False)
    monkeypatch.setattr(Pacer, "quick_frame_due", lambda _: False)
    _, step, engine = watched()
    for _ in range(8):
        step(10)
        engine.end_training()
    read = set(engine.state.points(SeriesKey(STEP_SIZE))["position"].tolist())
    assert read >= set(range(0, 80, 10))


def test_unrelated_errors_of_one_type_are_each_shown_once(slotviz_log):
    _, _, engine = watched()
    for key in ("first", "second", "first", *(f"step {number}" for number in range(5))):
        engine.work(lambda key=key: {}[key])
    assert [text.rpartition(": ")[2] for text in engine.state.notices.values()] == [
        "'first'",
        "'second'",
        "'step 0'",
    ]
    slotviz_log.clear()


def test_a_stop_that_arrives_while_a_breakpoint_takes_its_frame_stops():
    toy, step, engine = watched()
    seen = view(engine)

    def condition():
        if toy.counter == 3:
            on_read(toy, lambda: elsewhere(lambda: engine.halting.order("stop")))
        return toy.counter == 3

    engine.halting.add(condition, "pause")
    with pytest.raises(StopTraining):
        step(9)
    assert (toy.counter, seen) == (3, [])


def test_every_quick_press_of_step_runs_one_update():
    toy, step, engine = watched()
    seen = view(engine, "step step step", "step", "resume")
    engine.halting.add(2, "pause")

    def press_during_a_step():
        if toy.counter == 5:
            elsewhere(lambda: engine.halting.order("step"))

    step(9, press_during_a_step)
    assert (seen, toy.counter) == ([2, 5, 7], 9)


def test_a_stop_holds_for_the_rest_of_its_cell_and_no_longer():
    _, step, engine = watched()
    for cell_ends in (False, True):
        step()
        with pytest.raises(StopTraining):
            step(9, lambda: engine.halting.order("stop"))
        engine.end_training()
        if cell_ends:
            engine.halting.cell_ended()
        with nullcontext() if cell_ends else pytest.raises(StopTraining, match="does not start"):
            engine.refuse_if_stopped()


def test_a_failed_write_raises_and_leaves_no_mark():
    toy, step, engine = watched()
    step()
    toy.tensors[MOMENTUM].flags.writeable = False
    with pytest.raises(SlotvizError, match=r"Could not set momentum of w .*read-only"):
        engine.write(lambda _: {MOMENTUM: 7.0})
    assert engine.state.markers == ()


def test_a_write_from_another_thread_lands_between_two_updates_or_is_refused(monkeypatch):
    monkeypatch.setattr("slotviz.engine.engine._WRITE_PATIENCE", 0.01)
    toy, step, engine = watched()

    def write_during_the_update():
        with pytest.raises(SlotvizError, match="was not set"):
            elsewhere(lambda: engine.write(lambda _: {MOMENTUM: 7.0}))

    step(midway=write_during_the_update)
    assert toy.tensors[MOMENTUM].max() < 0
    elsewhere(lambda: engine.write(lambda _: {MOMENTUM: 7.0}))
    assert (toy.tensors[MOMENTUM].min(), engine.state.markers) == (7, ((1, "set momentum of w"),))


def test_marks_are_thinned_only_with_a_notice():
    _, _, engine = watched()
    for count in range(1, 260):
        engine.write(lambda _: {MOMENTUM: 0.0})
        told = LiveProvider(engine).state()
        assert (len(told.markers) < count) == any("too many marks" in n for n in told.notices)
    assert told.notices


def test_a_state_that_a_reader_holds_never_changes():
    _, step, engine = watched(every=1)
    step(3)
    held = engine.state
    losses = held.points(LOSS).copy()
    engine.apply(PointsAdded([Chunk.of(LOSS, np.array([2]), np.array([-1.0]), "logged")]))
    step(3)
    assert (held.step, len(held.frames.all), engine.state.value_at(LOSS, 2)) == (3, 4, -1)
    np.testing.assert_array_equal(held.points(LOSS), losses)
    with pytest.raises(FrozenInstanceError):
        held.position = 0


def test_a_capture_can_be_summarised_without_its_source():
    toy, step, engine = watched()
    step()
    capture = engine._sampler.capture(is_framed=True)
    largest = toy.tensors[WEIGHT].max()
    toy.tensors = toy.read = None
    frame = elsewhere(lambda: summarising.summarise(capture)).frame
    assert frame.summary(WEIGHT).stats[MAX] == largest


def test_each_frame_keeps_the_hyperparameters_of_its_time():
    toy, step, engine = watched(every=1)
    step()
    toy.rate = 0.02
    step()
    rates = [frame.optimizers[0].hyperparameters[0][1] for frame in engine.state.frames.all]
    assert rates == ["0.01", "0.01", "0.02"]


@pytest.mark.parametrize(("is_changed", "later"), [(False, [6, 8]), (True, [6, 7, 9, 13])])
def test_another_training_goes_on_with_the_count_of_readings_unless_the_set_up_changed(
    monkeypatch, is_changed, later
):
    _, step, engine = watched(every=10**6)
    read, judge = [], Diagnoser.judge

    def noting(self, reading):
        read.extend([reading.position] * reading.updates)
        judge(self, reading)

    monkeypatch.setattr(Diagnoser, "judge", noting)
    for count in (5, 9):
        for _ in range(count):
            step()
        engine.end_training()
        engine.apply(*[Marked("loaded")] * is_changed)
    assert read == [1, 2, 4, *later]
