"""The `slotviz` command. It exits with 0 if all is fine or the same, 1 if not, 2 on an error."""

import argparse
import json
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from slotviz.diffs import Diff, diff
from slotviz.errors import SlotvizError
from slotviz.snapshots import Snapshot, snapshot
from slotviz.state.findings import Finding


def main(arguments: Sequence[str] | None = None) -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    options = _parser().parse_args(arguments)
    try:
        if options.command == "show":
            shown = snapshot(options.path)
            report, status = _snapshot_json(shown) if options.json else shown, 0
        else:
            tolerances = {"rtol": options.rtol, "atol": options.atol}
            compared = diff(
                options.a, options.b, layers=options.layers, mapping=dict(options.map), **tolerances
            )
            report, status = (
                _diff_json(compared) if options.json else compared,
                int(not compared.same),
            )
    except Exception as error:  # A crash exits with 1, which a script would take for "different".
        message = (
            str(error) if isinstance(error, SlotvizError) else f"{type(error).__name__}: {error}"
        )
        print(f"slotviz: {message}", file=sys.stderr)
        report, status = {"error": message}, 2
    if options.json:
        print(json.dumps(_finite(report), indent=2))
    elif status != 2:
        encoding = sys.stdout.encoding or "utf-8"
        print(repr(report).encode(encoding, "replace").decode(encoding))
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "slotviz", description="Look into checkpoints, and compare them."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    show = commands.add_parser("show", help="list a checkpoint's weights and optimizer state")
    show.add_argument("path", metavar="PATH")
    compare = commands.add_parser("diff", help="compare two by value: exit 0 if the same, else 1")
    compare.add_argument("a", metavar="A", help="the source")
    compare.add_argument("b", metavar="B", help="the restored side")
    compare.add_argument(
        "--layers", action="append", metavar="GLOB", help="compare only these paths"
    )
    compare.add_argument(
        "--map", action="append", default=[], type=_rename, metavar="OLD=NEW", help="a rename"
    )
    compare.add_argument("--rtol", type=float, default=0.0, help="relative tolerance")
    compare.add_argument("--atol", type=float, default=0.0, help="absolute tolerance")
    for command in (show, compare):
        command.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _rename(text: str) -> tuple[str, str]:
    old, found, new = text.partition("=")
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} has no '='. Write OLD=NEW")
    return old, new


def _snapshot_json(shown: Snapshot) -> Any:
    contents = shown._contents
    return {
        "name": contents.name,
        "optimizer": shown.optimizer,
        "step": shown.step,
        "learning_rate": shown.learning_rate,
        "config": shown.config,
        "variables": [
            {
                "path": e.path,
                "shape": e.weight.shape,
                "dtype": e.weight.dtype,
                "slots": list(e.slots),
            }
            for e in contents.entries
        ],
        "state": list(shown.state),
        "findings": list(map(_finding_json, shown.findings)),
    }


def _diff_json(compared: Diff) -> Any:
    return {
        "same": compared.same,
        "verdict": compared.verdict,
        "findings": list(map(_finding_json, compared.findings)),
        "rows": [asdict(row) for row in compared.rows],
    }


def _finding_json(finding: Finding) -> Any:
    public = {name: value for name, value in vars(finding).items() if not name.startswith("_")}
    return public | {"cause": finding.cause and _finding_json(finding.cause)}


def _finite(value: Any) -> Any:
    """JSON has no infinity or NaN, so they are written as text."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
