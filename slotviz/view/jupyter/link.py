"""A run's outputs in a notebook, and the messages that keep them current."""

import base64
import math
import time
import uuid
from typing import Any, Literal

import msgspec
from IPython.display import display, update_display

from slotviz.view import messages, replies, service, wire
from slotviz.view.evidence import add_evidence
from slotviz.view.jupyter.channel import channel_of
from slotviz.view.jupyter.directory import directory_of
from slotviz.view.jupyter.messages import ListedRun, Place
from slotviz.view.jupyter.widget import ViewWidget
from slotviz.view.providers.provider import ViewProvider

_WIDGET_TYPE = "application/vnd.jupyter.widget-view+json"
# Seconds between pushes. Jupyter's server drops output beyond 1,000 messages a second.
_STATE_INTERVALS = {"used": 0.22, "seen": 1.0, "hidden": 5.0}
_COPY_INTERVAL, _OUTPUT_INTERVAL = 1.0, 30.0
_BRIEF_VARIABLES = 20


class Link:
    """The comm and the outputs of one provider. It pushes state, and passes requests on."""

    def __init__(self, provider: ViewProvider, kernel: Any) -> None:
        self._provider = provider
        self._channel, self._directory = channel_of(kernel), directory_of(kernel)
        self.places: dict[str, Place] = {}  # The cells that show it, by id.
        self._display_id = uuid.uuid4().hex
        self._created = time.time()
        self._widget: ViewWidget | None = None
        self._text = ""
        self._seen_as_widget = self._is_brief = False
        self._pushed_status: object = None
        self._pushed: messages.RunState | None = None
        self._published: object = None
        self._intervals: dict[str, float] = {}  # How often each view wants the state, by its id.
        self._state_interval = _STATE_INTERVALS["used"]
        self._last_state = self._next_copy = -math.inf
        self._next_output = time.monotonic() + _OUTPUT_INTERVAL
        for part in provider.parts:
            part.on_progress.append(self._progress)

    def show(self, text: str, place: Place | None) -> None:
        self._text = text
        if place:
            self.places = {**self.places, place.cell: place}
        if self._widget is None:
            self._widget = ViewWidget()
            self._widget.on_msg(lambda _widget, content, _buffers: self._receive(content))
            self._channel.listen(self._widget.model_id, self._receive)
            self._directory.entries[self._display_id] = self
            self._seen_as_widget = True  # Its first view needs something to start from.
        # A large model's whole copy would hold up the first paint. It follows when the cell ends.
        self._is_brief = self._channel.works and replies.is_large(self._provider.history)
        self._published = None if self._is_brief else self._signature()
        output = self._output()
        self._seen_as_widget = self._is_brief = False
        display(output, raw=True, display_id=self._display_id)
        self._note_view("sent")

    def _note_view(self, progress: Literal["sent", "answers"]) -> None:
        self._provider.note_view(progress if self._channel.works else "deaf")

    def publish(self) -> None:
        """Stores the current state in the run's outputs, which is what a saved notebook keeps."""
        self._push_state()
        if self._published != (signature := self._signature()):
            self._published = signature
            update_display(self._output(), raw=True, display_id=self._display_id)

    def listed(self) -> ListedRun | None:
        if (widget := self._widget) is None:
            return None
        places, state = list(self.places.values()), self._provider.state()
        return ListedRun(self._display_id, widget.model_id, self._created, places, state)

    def current_output(self) -> dict[str, Any]:
        """For a page that asks. It may do so on any thread, and training goes on meanwhile."""
        made: list[dict[str, Any]] = []
        self._provider.schedule(lambda: made.append(self._output()), reads_values=False).result()
        return made[0]

    def hand_over(self, provider: ViewProvider) -> None:
        """From now on another provider answers, which makes no progress."""
        self._stop_listening()
        self._provider = provider
        self.publish()

    def close(self) -> None:
        """The outputs stay, showing their saved copy."""
        self._stop_listening()
        self._directory.entries.pop(self._display_id, None)
        widget, self._widget = self._widget, None
        if widget is not None:
            update_display(self._output(), raw=True, display_id=self._display_id)
            self._channel.forget(widget.model_id)
            widget.layout.close()  # A widget of its own, which the next line leaves open.
            widget.close()

    def _stop_listening(self) -> None:
        for part in self._provider.parts:
            if self._progress in part.on_progress:
                part.on_progress.remove(self._progress)

    def _saved_copy(self) -> messages.SavedCopy:
        copy = self._provider.saved_copy(_BRIEF_VARIABLES if self._is_brief else None)
        add_evidence(self._provider.history, copy)
        return copy

    def _signature(self) -> object:
        """Changes whenever the saved copy would."""
        history = self._provider.history
        revisions = history.catalog_revision, history.frames.revision, history.series_revision
        return (
            *revisions,
            history.status,
            history.position,
            history.notices,
            history.markers,
            history.findings,
            self._provider.controls(),
        )

    def _output(self) -> dict[str, Any]:
        history, widget = self._provider.history, self._widget
        own = msgspec.to_builtins(
            messages.Output(
                version=wire.VERSION,
                run=self._display_id,
                created=self._created,
                updated=time.time(),
                comm=widget.model_id if widget else None,
                answers_while_busy=self._channel.works,
                copy=wire.encode_as_text(self._saved_copy()),
            )
        )
        output = {
            wire.MIME_TYPE: own,
            "image/png": base64.b64encode(self._provider.preview()).decode("ascii"),
            "text/plain": f"<slotviz view of {history.name} at step {history.step:,}>"
            if history.kind == "run"
            else self._text,
        }
        if widget:
            output[_WIDGET_TYPE] = {
                "version_major": 2,
                "version_minor": 1,
                "model_id": widget.model_id,
            }
            if self._seen_as_widget:
                widget.output = own
        return output

    def _receive(self, content: Any) -> None:
        if not isinstance(content, dict):
            return
        if content.get("kind") == "hello":
            self._seen_as_widget |= content.get("host") == "widget"
            self._note_view("answers")
            self._push_state()
        elif content.get("kind") == "attention":
            self._heed(str(content.get("view")), str(content.get("level")))
        else:
            service.answer(self._provider, content, self._send, self._is_in_use)
            if content.get("kind") in ("control", "replay"):
                self._push_state()

    def _heed(self, view: str, level: str) -> None:
        """The view that gets the most attention sets the pace of all."""
        slowest, before = _STATE_INTERVALS["hidden"], self._state_interval
        self._intervals[view] = _STATE_INTERVALS.get(level, slowest)
        self._intervals = {key: each for key, each in self._intervals.items() if each < slowest}
        if self._channel.works:  # Or a view that comes back into sight could not say so.
            self._state_interval = min(self._intervals.values(), default=slowest)
        if self._state_interval < before:
            self._push_state(if_changed=True)

    def _send(self, message: messages.Message) -> None:
        if self._widget is not None:
            body, buffer = wire.encode(message)
            self._widget.send(body, [buffer] if buffer else None)

    def _status(self) -> object:
        """A change in this is pushed at once."""
        return [part.history.status for part in self._provider.parts], self._provider.urgent()

    def _push_state(self, if_changed: bool = False) -> None:
        self._pushed_status, state = self._status(), self._provider.state()
        if not (if_changed and state == self._pushed):
            self._pushed = state
            self._send(messages.StateMessage(state))

    @property
    def _is_in_use(self) -> bool:
        return self._state_interval == _STATE_INTERVALS["used"]

    def _progress(self) -> bool:
        """Says whether it wants its next turn soon."""
        self._channel.pump()
        self._push_if_due()
        return self._is_in_use or self._channel.needs_pump

    def _push_if_due(self) -> None:
        now = time.monotonic()
        if now < self._last_state + self._state_interval and self._pushed_status == self._status():
            return
        self._last_state, training = now, self._provider.history.status == "training"
        self._push_state(if_changed=training)
        if not training:
            return
        if not self._channel.works and now >= self._next_copy:
            # No click can reach the kernel, so every layer is sent unasked.
            self._send(messages.CopyMessage(self._saved_copy()))
            self._next_copy = now + self._wait(now, _COPY_INTERVAL)
        # For autosave. A widget's view would be torn down under the user's hand.
        if now >= self._next_output and not self._seen_as_widget:
            self.publish()
            self._next_output = now + self._wait(now, _OUTPUT_INTERVAL, share=0.1)

    def _wait(self, started: float, at_least: float, share: float = 1.0) -> float:
        return max(at_least, (time.monotonic() - started) / (self._provider.budget * share))
