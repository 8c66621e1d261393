"""A view without a browser: it asks what the real one asks, as often as that is allowed to."""

import json
import queue
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from slotviz.api.run import Run
from slotviz.engine import engine
from slotviz.sources.keras.tracking import eager_feed
from slotviz.view import wire
from slotviz.view.jupyter import link
from slotviz.view.messages import Message, Reply, RunState


def use_clock(clock: Callable[[], float]) -> None:
    """Has a run pace itself by this clock, in place of the wall's."""
    engine.perf_counter = eager_feed.perf_counter = clock


class Client(link.Link):
    """Requests come from a thread, as on ipykernel 7. `clock` runs only while training does."""

    def __init__(self, run: Run, clock: Callable[[], float], is_in_use: bool = False) -> None:
        link.time = SimpleNamespace(monotonic=clock, time=clock)
        super().__init__(run._provider(), kernel=None)
        self._channel.works, self._seen_as_widget, self._clock = True, True, clock
        self._hurry = 10 if is_in_use else 1
        self._inbox: queue.Queue[Message] = queue.Queue()
        self._heed("benchmark", "used" if is_in_use else "seen")
        threading.Thread(target=self._follow, daemon=True).start()

    def settle(self) -> None:
        if self._inbox.unfinished_tasks:
            self._inbox.join()

    def _send(self, message: Message) -> None:
        json.dumps(wire.encode(message)[0])
        self._inbox.put(message)

    def _follow(self) -> None:
        asked: dict[str, object] = {}
        free_at: dict[str, float] = {}
        requests = {}
        while True:
            message = self._inbox.get()
            if isinstance(message, Reply):
                hurry = self._hurry if message.id == "inspection" else 1
                free_at[message.id] = self._clock() + message.rest / hurry
            else:
                requests = self._requests(message.state)
            for kind, (revision, request) in requests.items():
                if asked.get(kind) != revision and free_at.get(kind, 0) <= self._clock():
                    asked[kind], free_at[kind] = revision, float("inf")
                    self._receive({"kind": kind, "id": kind, **request})
            self._inbox.task_done()

    def _requests(self, state: RunState) -> dict[str, tuple[object, dict[str, Any]]]:
        path, frames = self._provider.history.catalog.variables[0].path, state.revisions.frames
        slot = {"variable": path, "quantity": "velocity"}
        return {
            "inspection": (state.position, {"variable": path, "live": True}),
            "timeline": (state.revisions.series, {"variable": path}),
            "overview": (frames, {**slot, "stat": "rms", "filter": ""}),
            "distribution": (frames, slot),
        }
