"""Steps after which nothing is due. They run little, and still leave nothing out."""

import math
import sys
import threading

import pytest
from torch import nn, optim

import slotviz
from slotviz.sources.torch import turns
from tests.interrupts import PACKAGE, interrupt_at, lines_of
from tests.pytorch.loops import array, loss_at, mlp, the, train


@pytest.fixture
def loop(monkeypatch):
    """It is past its early readings. The engine's clock stands still, so nothing else is due."""
    monkeypatch.setattr("slotviz.engine.engine.perf_counter", lambda: 1.0)
    monkeypatch.setattr(turns, "_LONGEST_REST", math.inf)
    model = mlp()
    optimizer = optim.Adam(model.parameters(), 0.01)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    run = slotviz.watch(model, optimizer)
    train(model, optimizer, 70, scheduler)
    assert run._tracker._resting
    return model, optimizer, scheduler, run


def test_an_ordinary_step_makes_few_calls(loop):
    (model, optimizer, scheduler, _), calls = loop, []

    def count(frame, event, _):
        calls[-1] += event == "call" and frame.f_code.co_filename.startswith(PACKAGE)

    for _ in range(20):
        calls.append(0)
        sys.setprofile(count)
        train(model, optimizer, 1, scheduler)
        sys.setprofile(None)
    assert 0 < min(calls) <= 42


def test_a_job_between_two_steps_holds_up_the_second(loop):
    model, optimizer, scheduler, run = loop
    has_begun, is_updating, overlaps = threading.Event(), threading.Event(), []
    optimizer.register_step_pre_hook(lambda *_: is_updating.set())

    def job():
        has_begun.set()
        overlaps.append(is_updating.wait(0.3))

    thread = threading.Thread(target=run._engine.submit, args=[job])
    thread.start()
    assert has_begun.wait(10)
    train(model, optimizer, 1, scheduler)
    thread.join()
    assert overlaps == [False]


@pytest.mark.parametrize("when", ["within the step", "as its turn comes to rest"])
def test_a_job_that_comes_during_the_last_step_runs_after_it(loop, when, monkeypatch):
    (model, optimizer, scheduler, run), jobs = loop, []

    def submit(*_):
        jobs.append(run._engine.submit(lambda: int(optimizer.state[model.out.bias]["step"])))

    if when == "within the step":
        optimizer.register_step_pre_hook(submit)
    else:
        kind = type(run._tracker._resting._call)
        monkeypatch.setattr(kind, "go_on", lambda call, ask=kind.go_on: (ask(call), submit())[0])
    train(model, optimizer, 1, scheduler)
    assert jobs[0].result(0) == 71


def test_a_slot_is_set_and_a_stop_is_made_at_once(loop):
    model, optimizer, scheduler, run = loop
    run.set_slot("out/bias", "exp_avg", 0.0)
    assert not array(optimizer.state[model.out.bias]["exp_avg"]).any()
    train(model, optimizer, 5, scheduler)
    with run:
        run.break_when(77, "stop")
        train(model, optimizer, 9, scheduler)
    assert optimizer.state[model.out.bias]["step"] == run.frames[-1] == 77


def test_a_wait_between_two_steps_is_not_counted_as_training(loop, monkeypatch):
    model, optimizer, scheduler, run = loop
    now = run._tracker._resting._rested_at + 600
    monkeypatch.undo()
    for module in ("engine.engine", "sources.torch.tracker"):
        monkeypatch.setattr(f"slotviz.{module}.perf_counter", lambda: now)
    train(model, optimizer, 1, scheduler)
    assert run._engine.pacer.trained <= 1


def test_passes_that_are_dropped_or_of_another_model_are_no_part_of_the_loss(loop):
    (model, optimizer, scheduler, run), other, losses = loop, mlp(), []
    for step in range(12):
        optimizer.zero_grad()
        if step % 3:
            loss_at(model if step % 3 == 1 else other, 7).backward()
        losses += train(model, optimizer, 1, scheduler)
    assert run.series["loss"].values[70:].tolist() == losses


def test_a_second_run_that_attaches_between_two_steps_sees_all_of_the_next(loop):
    model, optimizer, scheduler, run = loop
    optimizer.zero_grad()
    second = slotviz.watch(model.out, optimizer)
    losses = train(model, optimizer, 3, scheduler)
    assert (
        second.series["loss"].values.tolist() == run.series["loss"].values[70:].tolist() == losses
    )


def test_a_loop_that_stops_clearing_its_gradients(loop):
    model, optimizer, _, run = loop
    for step in range(20):
        loss_at(model, step).backward()
        optimizer.step()
    assert the(run, "loss-setup").step == 70


@pytest.mark.parametrize(
    ("way", "is_due"), [("plain", False), ("closure", False), ("clipping", True)]
)
@pytest.mark.one_in(3)
def test_after_an_interrupt_at_any_line_the_run_goes_on_whole(loop, way, is_due):
    (model, optimizer, scheduler, run), applied = loop, {}

    def count():
        return int(optimizer.state[model.out.bias]["step"])

    def closure():
        optimizer.zero_grad()
        (loss := loss_at(model, count())).backward()
        applied[count()] = optimizer.param_groups[0]["lr"], loss.item()
        if way == "clipping":
            nn.utils.clip_grad_norm_(model.parameters(), 1)

    def step():
        if is_due:
            run._engine.hurry()
        optimizer.step(closure) if way == "closure" else (closure(), optimizer.step())
        scheduler.step()

    places, reached = lines_of(lambda: [step(), step()], ["sources/torch"]), 0
    for index, place in enumerate(places):
        reached += interrupt_at(place, step)
        assert not run._engine.is_in_call_here(), place
        if index % 2:  # A look at the results may come first, or the next step.
            assert run.learning_rate.steps[-1] == count() - 1, place
        step(), step()
    assert reached > 0.7 * len(places) > 100
    for column, series in enumerate([run.learning_rate, run.series["loss"]]):
        assert series.steps.tolist() == list(range(count()))
        assert not series.segments.any()
        assert series.values[70:].tolist() == [applied[at][column] for at in range(70, count())]


def test_an_update_is_kept_though_a_hook_of_the_users_fails_after_it():
    model = mlp()
    optimizer = optim.SGD(model.parameters(), 0.01)  # It has no counter that would tell.
    run = slotviz.watch(model, optimizer)
    for register in (optimizer.register_step_post_hook, optimizer.register_step_pre_hook):
        with register(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            train(model, optimizer, 1)
    losses = train(model, optimizer, 2)
    assert run.series["loss"].values.tolist() == [loss_at(mlp(), 0).item(), *losses]
