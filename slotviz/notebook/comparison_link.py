"""A comparison's outputs in a notebook, kept current as any of its runs goes on."""

import io
from collections.abc import Mapping
from typing import Any

from PIL import Image

from slotviz.notebook import compared
from slotviz.notebook.link import Link
from slotviz.notebook.replies import Reply
from slotviz.notebook.service import TIMELINE_POINTS, Service
from slotviz.plots.still import still
from slotviz.plots.together import Together


class ComparisonService(Service):
    _origin: Together

    def _result(self, request: Mapping[str, Any]) -> Any:
        match request["kind"]:
            case "catalog":
                return compared.catalog(self._origin)
            case "inspection":
                return compared.inspection(self._origin, request)
            case "timeline":
                points = None if request.get("whole") else TIMELINE_POINTS
                return self._origin.timeline(request.get("span"), request.get("variable"), points)
        return super()._result(request)


class ComparisonLink(Link):
    _origin: Together

    def __init__(self, together: Together, kernel: Any) -> None:
        super().__init__(together, kernel)
        self._service = ComparisonService(together)
        for part in together.parts:
            part.on_progress.append(self._progress)

    def close(self) -> None:
        for part in self._origin.parts:
            part.on_progress.remove(self._progress)
        super().close()

    def _status(self) -> object:
        self._origin.refresh_status()
        return [each.status for each in self._origin.histories]

    def _state(self) -> Reply:
        return compared.state(self._origin)

    def _saved_copy(self) -> Reply:
        return compared.saved_copy(self._origin)

    def _still(self) -> bytes:
        """Each run's own picture, one below the other."""
        pictures = [Image.open(io.BytesIO(still(each))) for each in self._origin.histories]
        whole = Image.new("RGB", (pictures[0].width, sum(each.height for each in pictures)))
        for index, picture in enumerate(pictures):
            whole.paste(picture, (0, sum(each.height for each in pictures[:index])))
        encoded = io.BytesIO()
        whole.save(encoded, "PNG")
        return encoded.getvalue()
