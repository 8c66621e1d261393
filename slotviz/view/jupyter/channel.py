"""Getting a view's messages while a cell keeps the kernel busy.

A kernel handles one shell message at a time, so a click would wait for `fit` to end. This takes
slotviz's messages out of the line and leaves every other one as it was. It publishes no status,
so the kernel still shows as busy. It rests on ipykernel's internals, which are checked first.
"""

import inspect
import logging
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

Handler = Callable[[Any], None]
_Taker = Callable[[Any, Any], None]  # Of a whole message, and of who has sent it.
_PUMP_INTERVAL = 0.02


class BusyChannel:
    """The way in for a view's messages while the kernel is busy.

    The base is the fallback for an unknown kernel: messages wait their turn.
    """

    works = needs_pump = False

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._handlers: dict[str, Handler] = {}
        self._targets: dict[str, str] = {}

    def listen(self, comm_id: str, handler: Handler, target: str | None = None) -> None:
        """With a `target`, it also tells this comm to whoever asks for those of that target."""
        self._handlers[comm_id] = handler
        if target:
            self._targets[target] = comm_id

    def forget(self, comm_id: str) -> None:
        self._handlers.pop(comm_id, None)

    def pump(self) -> None:
        """Called between training steps."""

    def _taker_for(self, frames: Any) -> _Taker | None:
        """Only peeks: a message can be deserialized once, since its signature is remembered."""
        session = self._kernel.session
        try:
            _, parts = session.feed_identities(frames, copy=False)
            kind = session.unpack(parts[1].bytes)["msg_type"]
            if kind not in ("comm_msg", "comm_info_request"):
                return None
            content = session.unpack(parts[4].bytes)
            if kind == "comm_info_request":
                return self._tell_comm if content.get("target_name") in self._targets else None
            handler = self._handlers.get(content["comm_id"])
            if handler is None or content["data"]["method"] != "custom":
                return None
            return lambda message, _: handler(message["content"]["data"].get("content"))
        except Exception:
            return None  # The kernel has its own way with a malformed message.

    def _tell_comm(self, request: Any, sender: Any) -> None:
        target, kernel = request["content"]["target_name"], self._kernel
        reply = {"status": "ok", "comms": {self._targets[target]: {"target_name": target}}}
        kernel.session.send(kernel.shell_stream, "comm_info_reply", reply, request, sender)

    def _deliver(self, take: _Taker, frames: Any) -> None:
        session = self._kernel.session
        try:
            sender, parts = session.feed_identities(frames, copy=False)
            message = session.deserialize(parts, content=True, copy=False)  # Checks the signature.
            take(message, sender)
        except Exception:
            logging.getLogger("slotviz").debug("Dropped a message from a view.", exc_info=True)


def _receiver(kernel: Any) -> Any:
    return getattr(getattr(kernel, "shell_stream", None), "_recv_callback", None)


def _queue(kernel: Any) -> Any:
    return getattr(getattr(kernel, "msg_queue", None), "_queue", None)


class _Intercept(BusyChannel):
    """The channel for ipykernel 7, which receives on a thread of its own. slotviz answers there."""

    works = True

    @staticmethod
    def fits(kernel: Any) -> bool:
        thread = getattr(kernel, "shell_channel_thread", None)
        return hasattr(thread, "io_loop") and inspect.iscoroutinefunction(_receiver(kernel))

    def __init__(self, kernel: Any) -> None:
        super().__init__(kernel)
        kernels_own = _receiver(kernel)

        async def receive(frames: Any) -> None:
            if take := self._taker_for(frames):
                self._deliver(take, frames)
            else:
                await kernels_own(frames)

        kernel.shell_channel_thread.io_loop.add_callback(
            kernel.shell_stream.on_recv, receive, copy=False
        )


class _Pump(BusyChannel):
    """The channel for ipykernel 6, which receives on the training thread. slotviz looks between
    steps."""

    works = needs_pump = True
    _next_pump = 0.0

    @staticmethod
    def fits(kernel: Any) -> bool:
        queue = _queue(kernel)
        return isinstance(queue, deque) and hasattr(getattr(kernel, "shell_stream", None), "flush")

    def pump(self) -> None:
        if (
            monotonic() < self._next_pump
            or threading.current_thread() is not threading.main_thread()
        ):
            return
        import zmq

        self._next_pump = monotonic() + _PUMP_INTERVAL
        self._kernel.shell_stream.flush(zmq.POLLIN)
        queue = _queue(self._kernel)
        for entry in list(queue):
            arguments = entry[-1]
            if arguments and (take := self._taker_for(arguments[0])):
                queue.remove(entry)
                self._deliver(take, arguments[0])
        self._kernel.shell_stream.flush(zmq.POLLOUT)  # Or a reply would wait for the cell to end.


_channels: dict[int, BusyChannel] = {}


def channel_of(kernel: Any) -> BusyChannel:
    if id(kernel) not in _channels:
        kinds = (
            kind for kind in (_Intercept, _Pump) if hasattr(kernel, "session") and kind.fits(kernel)
        )
        _channels[id(kernel)] = next(kinds, BusyChannel)(kernel)
    return _channels[id(kernel)]
