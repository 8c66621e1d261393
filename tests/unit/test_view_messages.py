"""What a view is told, and how often."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from slotviz.history.state import HistoryState
from slotviz.view import comparison_replies
from slotviz.view.jupyter import link
from slotviz.view.numbers import readable
from slotviz.view.providers.provider import ViewProvider


def test_thousands_are_written_out():
    assert [readable(v) for v in (3234.5, -20, 1e-7, 2.5e6)] == ["3,230", "-20", "1e-07", "2.5e+06"]


def test_the_noise_of_a_level_is_its_standard_error_whatever_the_trend():
    rng = np.random.default_rng(0)
    runs = np.linspace(30, 1, 500) + rng.normal(0, 0.2, (300, 500))
    told = [comparison_replies._noise(losses, 500, 50) for losses in runs]
    assert np.mean(told) == pytest.approx(runs[:, -50:].mean(axis=1).std(), rel=0.1)
    assert comparison_replies._noise(np.ones(4), 4, 1) is None


class Training(ViewProvider):
    history = replace(HistoryState("run", 0), status="training")


@pytest.fixture
def pushes(monkeypatch):
    """Counts the states that are sent in ten seconds, after views have told their attention."""
    now, sent, provider = [0.0], [], Training(0.02)
    monkeypatch.setattr(link, "time", SimpleNamespace(monotonic=lambda: now[0], time=float))
    channel = SimpleNamespace(works=True, needs_pump=False, pump=bool)
    monkeypatch.setattr(link, "channel_of", lambda _: channel)
    monkeypatch.setattr(link, "directory_of", bool)
    made = link.Link(provider, None)
    made._send, made._seen_as_widget = sent.append, True

    def count(status="training", ticks=1000, **levels):
        sent.clear()
        for view, level in levels.items():
            made._receive({"kind": "attention", "view": view, "level": level})
        for _ in range(ticks):
            now[0] += 0.01
            position = provider.history.position + 1
            provider.history = replace(provider.history, position=position, status=status)
            made._progress()
        return len(sent)

    return count


def test_the_view_with_most_attention_sets_the_pace(pushes):
    assert pushes(a="used", b="hidden") >= 40
    assert 9 <= pushes(a="seen") <= 11
    assert pushes(a="hidden") <= 2
    assert pushes(ticks=0, b="used") == 1


def test_a_hidden_view_hears_at_once_that_training_has_ended(pushes):
    pushes(ticks=2, a="hidden")
    assert pushes(ticks=1, status="idle") == 1
