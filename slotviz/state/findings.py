"""A diagnosis, with its evidence and advice."""

import html
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

KINDS = (
    *("no-slots", "unused-rows", "restore", "weights-differ", "slots-missing", "slots-misplaced"),
    *("optimizer-changed", "counter", "lr-changed", "restore-pending", "owner-unknown"),
)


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
        return f"[{self.severity}] {self.kind}: {self.message} {self.advice}".rstrip()

    def _repr_html_(self) -> str:
        text = html.escape(f"{self.message} {self.advice}")
        return f"<p><b>{self.kind}</b> ({self.severity}): {text}</p>"


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda each: ("error", "warning", "info").index(each.severity))
