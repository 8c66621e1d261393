"""Numbers as a reader wants them, and as `number` in src/format.ts writes them."""


def readable(value: float, digits: int = 3) -> str:
    """`3,230`, and not `3.23e+03`."""
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:,.{max(digits, 6)}g}"
