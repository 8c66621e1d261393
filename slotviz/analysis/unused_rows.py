"""The `unused-rows` finding: inputs or tokens that training has never reached."""

import numpy as np

from slotviz.state.contents import Contents
from slotviz.state.findings import Finding
from slotviz.state.text import listing

KIND = "unused-rows"


def unused_rows(contents: Contents) -> list[Finding]:
    """Only a slot of squared gradients can show it: any gradient leaves a trace there."""
    findings = []
    for entry in contents.entries:
        meanings = {name: contents.meanings.get(name) for name in entry.slots}
        squares = [
            name for name, m in meanings.items() if m and m.signed is False and "g²" in m.formula
        ]
        shape = entry.weight.shape
        if entry.name not in ("kernel", "embeddings") or len(shape) != 2 or not squares:
            continue
        slot = entry.slots[squares[-1]]
        rows = np.flatnonzero(~slot.load().any(axis=1)).tolist() if slot.shape == shape else []
        if 0 < len(rows) < shape[0]:
            what = (
                "ids that never occur"
                if entry.name == "embeddings"
                else "inputs that are always zero"
            )
            message = (
                f"{len(rows):,} of {shape[0]:,} rows of {entry.path} show no gradient: "
                f"{listing(rows)}."
            )
            advice = f"They belong to {what}, so their weights have learned nothing."
            findings.append(
                Finding(KIND, "info", contents.step or 0, (entry.path,), message, advice)
            )
    return findings
