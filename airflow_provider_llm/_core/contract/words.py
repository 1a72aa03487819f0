"""How counts and dollars are written."""

from __future__ import annotations

import math


def counted(number: float, one: str, many: str | None = None) -> str:
    """`counted(1, "row")` is "1 row". Give `many` where more than an s changes, as with "row is" and "rows are"."""
    return f"{number:,.0f} {one if round(number) == 1 else many or one + 's'}"


def dollars(amount: float | None, *, up: bool = False) -> str:
    """In cents, or to two significant digits if that takes more, so that no amount is rounded to nothing.

    `up` is for an amount that must be enough.
    """
    if amount is None:
        return "unknown"
    digits = max(2, 1 - int(f"{amount:.1e}".partition("e")[2]))
    shown = math.ceil(round(amount * 10**digits, 6)) / 10**digits if up else amount
    return f"${shown:,.{digits}f}"


def caching_in_words(saved: float) -> str:
    return f"saved {dollars(saved)}" if saved >= 0 else f"cost {dollars(-saved)} more than it saved"


def cost_in_words(expected: float | None, most: float | None) -> str:
    if most is None:
        return "unknown"
    return f"at most {dollars(most)}" if expected is None else f"about {dollars(expected)}, at most {dollars(most)}"
