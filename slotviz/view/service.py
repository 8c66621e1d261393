"""Taking a view's requests off the wire, and seeing that each gets a reply."""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from time import perf_counter, thread_time
from typing import Any

import msgspec
import numpy as np

from slotviz.core.errors import SlotvizError
from slotviz.view.messages import InspectionRequest, Reply, ReportRequest, Request
from slotviz.view.providers.provider import ViewProvider
from slotviz.view.report import report

# What a view's periodic refreshes of one plot may take, as a share of the budget.
_INSPECTOR_SHARE, _OTHER_SHARE = 0.2, 0.1
_LEFT_OPEN = 0.5  # What remains of that while nobody uses the view.


def answer(
    provider: ViewProvider,
    content: Mapping[str, Any],
    send: Callable[[Reply], None],
    is_in_use: bool = True,
) -> None:
    """A request may come on any thread. Only a live inspection touches the model, and that waits
    until training is between two calls."""
    asker = str(content.get("id"))
    try:
        request: Request = msgspec.convert(content, Request)
    except msgspec.ValidationError as error:
        send(Reply(asker, 0, error=f"slotviz cannot read this request ({error}). Reload the page."))
        return
    is_inspection = isinstance(request, InspectionRequest)
    is_live = isinstance(request, InspectionRequest) and request.live
    clock = perf_counter if is_live else thread_time  # Training waits for all of a live one.

    def respond() -> None:
        started = clock()
        if isinstance(request, ReportRequest):
            result: object = np.frombuffer(report(provider, is_busy=True), np.uint8)
        else:
            result = provider.answer(request)
        share = _INSPECTOR_SHARE if is_inspection else _OTHER_SHARE
        share *= 1 if is_in_use else _LEFT_OPEN
        send(Reply(asker, (clock() - started) / (provider.budget * share), result))

    def tell_failure(done: "Future[None]") -> None:
        if isinstance(error := done.exception(), SlotvizError):
            send(Reply(asker, 0, error=str(error)))
        elif error:
            logging.getLogger("slotviz").debug("A request failed.", exc_info=error)
            text = f"Could not answer this request ({type(error).__name__}: {error})."
            send(Reply(asker, 1, error=text))

    provider.schedule(respond, is_live).add_done_callback(tell_failure)
