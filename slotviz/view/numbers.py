"""Numbers as a reader wants them, and as `number` in src/format.ts writes them."""

from slotviz.core.text import plain


def readable(value: float, digits: int = 3) -> str:
    """`3,230`, and not `3.23e+03`."""
    return f"{float(plain(value, digits)):,g}"
