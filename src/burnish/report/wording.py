"""How numbers, names and long texts are written on a page."""

import math
from typing import Any

from burnish.console import printable


def number(value: Any, form: str = "") -> str:
    """By default to four digits. The log has null for what was not finite."""
    if not isinstance(value, int | float) or not math.isfinite(value):
        return "–"
    if not form:
        form = ",.0f" if isinstance(value, int) or 1000 <= abs(value) < 1e6 else ".4g"
    if form.endswith("g") and 0 < abs(value) < 1e-3:  # zeros after the point are hard to count
        return _with_exponent(value, int(form[1:-1]))
    return format(value, form).replace("e+0", "e").replace("e+", "e")


def tick_label(value: float) -> str:
    for size, unit in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1000 * size:
            return number(value / size, ".6g") + unit
    return _with_exponent(value, 6) if abs(value) >= 1e3 else number(value, ".6g")


def _with_exponent(value: float, digits: int) -> str:
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"


def clipped(text: Any, most: int = 400) -> str:
    """No one text may fill the page, and a control character is shown in place of being dropped."""
    whole = str(text)
    return printable(whole if len(whole) <= most else f"{whole[:most]}…")


def valid_text(text: str) -> str:
    """A file's name can hold bytes that are no text. They are spelled out."""
    return text.encode("utf-8", "backslashreplace").decode()
