"""Runs the rules of findings on broken and healthy programs, and prints how they did.

It exits with 1 on a false alarm or a missed fault in the planted or the real programs. The unseen
ones have no expected kind: each one's first finding is printed beside its true cause, to be judged.
"""

import argparse
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import keras

import slotviz
from benchmarks.findings import faults, healthy, unseen
from benchmarks.findings.real import registry
from slotviz.core.findings import Finding

NOTES = ("unused-rows", "no-slots")
UPSETS = ("spike", "step-size")  # If one of these ends in a divergence, that may lead.


class Program(NamedTuple):
    """`kinds` may rightly come first. It is empty for a healthy program, and None if unknown."""

    name: str
    train: Callable[[], object]
    kinds: tuple[str, ...] | None
    cause: str = ""


def planted() -> Iterator[Program]:
    for kind, scenarios in faults.FAULTS.items():
        yield from (Program(name, train, (kind,)) for name, train in scenarios.items())
    yield from (Program(name, train, ()) for name, train in healthy.HEALTHY.items())


def with_fix(program: registry.Broken, kinds: tuple[str, ...] | None) -> Iterator[Program]:
    name, cause = program.__name__, " ".join(str(program.__doc__).split())
    yield Program(name, partial(program, slotviz.watch, False), kinds, cause)
    yield Program(f"{name}, fixed", partial(program, slotviz.watch, True), ())


def real() -> Iterator[Program]:
    for program, kinds in registry.BROKEN:
        yield from with_fix(program, kinds)
    yield from (Program(f.__name__, partial(f, slotviz.watch), ()) for f in registry.HEALTHY)


SETS = {
    "planted": planted,
    "real": real,
    "unseen": lambda: (each for program in unseen.PROGRAMS for each in with_fix(program, None)),
}


def findings(program: Program, seed: int) -> list[Finding]:
    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    program.train()
    with slotviz.current() as run:
        if "hit an error" in repr(run):
            raise RuntimeError(repr(run))
        return run.findings


def is_right(program: Program, found: list[Finding]) -> bool:
    """For an unseen program, whether there is any warning."""
    alarms = [each for each in found if each.severity != "info"]
    if not program.kinds:
        return bool(alarms) == (program.kinds is None)
    if program.kinds[0] in NOTES:
        return not alarms and program.kinds[0] in (each.kind for each in found)
    kinds = [each.kind for each in alarms]
    if kinds[:1] == ["diverged"] and len(program.kinds) == 1 and program.kinds[0] in UPSETS:
        return program.kinds[0] in kinds
    return bool(alarms) and found[0].kind in program.kinds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=list(SETS), default=list(SETS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--only", default="", help="programs whose name holds this text")
    parser.add_argument("--verbose", action="store_true", help="print every finding")
    options, failures = parser.parse_args(), 0
    logging.getLogger("slotviz").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    for name in options.sets:
        scores: dict[bool, list[bool]] = {True: [], False: []}  # By whether it is healthy.
        programs = [each for each in SETS[name]() if options.only in each.name]
        for program, seed in ((each, seed) for each in programs for seed in options.seeds):
            found = findings(program, seed)
            scores[program.kinds == ()].append(right := is_right(program, found))
            if options.verbose or not right or program.kinds is None:
                shown = found if options.verbose else found[:1]
                print(f"{program.name}: {program.cause}", *shown or ["no finding"], sep="\n    ")
        quiet, caught = (f"{sum(scores[each])} of {len(scores[each])}" for each in (True, False))
        what = "a warning" if name == "unseen" else "the right kind first"
        print(f"== {name}: {what} on {caught} broken runs; no warning on {quiet} healthy ones")
        failures += name != "unseen" and not all(scores[True] + scores[False])
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
