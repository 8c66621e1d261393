"""The `clipping` finding: a limit on the gradients that nearly every update runs into."""

import math

import numpy as np

from slotviz.analysis import advice
from slotviz.analysis.outcome import outcome_of
from slotviz.analysis.rules.rule import Rule
from slotviz.core.series import CLIPPED, GRAD_NORM, SeriesKey
from slotviz.core.text import plain
from slotviz.numerics.reading import Reading

KIND = "clipping"
_SHARE, _FEWEST, _WINDOW = 0.95, 30, 500
# How far below the gradients a limit must be to starve training. An adaptive optimizer scales the
# gradient up again, until epsilon takes over.
_STARVES_PLAIN, _STARVES_ADAPTIVE = 20, 1e4


class Clipping(Rule):
    """The rule for clipping that sets the size of the steps."""

    def judge(self, reading: Reading) -> None:
        history, start = self.history, self.history.segments[-1].start
        if not (limits := history.setup.loop.clipping):
            self.board.withdraw(KIND)
            return
        since = max(start, reading.position - _WINDOW)
        bites = history.points(SeriesKey(CLIPPED), since)["value"]
        norms = history.points(SeriesKey(GRAD_NORM), since)["value"]
        if min(len(bites), len(norms)) < _FEWEST or bites.mean() < _SHARE:
            self.board.withdraw(KIND)
            return
        (name, limit), norm = limits[0], float(np.median(norms))
        trained = reading.roster.trained
        parts = {"clipvalue": int(reading.roster.sizes[trained].sum()), "clipnorm": len(trained)}
        size = norm / math.sqrt(parts.get(name, 1) or 1)
        what = {"clipvalue": "an element's", "clipnorm": "a variable's"}.get(name, "the whole")
        is_plain = advice.optimizer_name(history) in advice.PLAIN_OPTIMIZERS
        is_starving = size > limit * (_STARVES_PLAIN if is_plain else _STARVES_ADAPTIVE)
        message = (
            f"{name}={plain(limit)} has cut the gradient in {100 * bites.mean():.0f} % of the last "
            f"{len(bites):,} updates, where {what} gradient is about {plain(size, 2)}."
        )
        better = f"{name}={plain((10 if name == 'clipvalue' else 3) * size, 1)}"
        if is_starving and not (outcome_of(history).skill or 0) > 0.8:
            message += (
                f" So the steps are some {size / limit:,.0f} times smaller than without it."
                * is_plain
            )
            self.board.post(KIND, "warning", start, [], message, f"Use {better}, or remove it.")
        else:
            text = (
                "So the limit, and not the gradient, sets the size of the updates. To catch only "
                f"outliers, use about {better}."
            )
            self.board.post(KIND, "info", start, [], message, text)
