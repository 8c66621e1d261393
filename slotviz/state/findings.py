"""A diagnosis, with its evidence and advice."""

import html
from dataclasses import dataclass
from typing import Literal

KINDS = ("no-slots",)


@dataclass(frozen=True, repr=False)
class Finding:
    kind: str
    severity: Literal["error", "warning", "info"]
    step: int
    variables: tuple[str, ...]
    message: str
    advice: str
    cause: "Finding | None" = None

    def __repr__(self) -> str:
        return f"[{self.severity}] {self.kind}: {self.message} {self.advice}"

    def _repr_html_(self) -> str:
        text = html.escape(f"{self.message} {self.advice}")
        return f"<p><b>{self.kind}</b> ({self.severity}): {text}</p>"
