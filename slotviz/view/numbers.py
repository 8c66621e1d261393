"""Numbers as a reader wants them, and as `number` in src/format.ts writes them."""

import re

# What the format `.3g` makes of ten to a million, unless it is part of a name or of code.
_NEEDLESS_EXPONENT = re.compile(r"(?<![\w./=(\[-])-?\d(\.\d+)?e\+0[1-5](?![\w/])")


def readable(value: float, digits: int = 3) -> str:
    """`3,230`, and not `3.23e+03`."""
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:,.{max(digits, 6)}g}"


def readable_in(sentence: str) -> str:
    return _NEEDLESS_EXPONENT.sub(lambda found: readable(float(found[0]), 12), sentence)
