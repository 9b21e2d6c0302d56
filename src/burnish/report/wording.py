"""How figures, names and long texts are written on a page."""

import math
from typing import Any

from burnish.console import printable

MEANINGS = {
    "mean_recall": "the mean of recall at 1, 5 and 10, from text to image and back",
    "answer_accuracy": "how many questions are answered rightly",
    "closed_accuracy": "the same, where the answer is yes or no",
    "open_accuracy": "the same, for the other questions",
    "shuffled_accuracy": "the same, with each image swapped for another",
    "free_accuracy": "the same, with answers that the decoder writes",
    "bleu4": "the overlap of captions and references, in words",
    "cider": "the overlap of captions and references, with rare words counting for more",
    "knn_top1": "how many images their nearest neighbours classify rightly",
    "linear_top1": "how many images a linear probe classifies rightly",
    "twin_top1": "how many altered copies find their own image",
    "twin_top1_unseen": "how many copies find their image, under a change not trained on",
    "knn_top1_shifted": "how many altered copies are classified rightly",
    "knn_top1_unseen": "how many copies are classified rightly, under a change not trained on",
    "robustness_index": "how far neighbours go by the class and not by the site",
    "patch_top1": "how many patches find their place in another crop",
    "effective_rank": "how many directions the embeddings use",
    "exact_match": "how many outputs equal a reference",
    "chrf": "the overlap of outputs and references, in characters",
    "bleu": "the overlap of outputs and references, in words",
    "rouge_l": "the longest run of words in a reference's order",
    "execution_accuracy": "how many queries return the reference's rows",
    **{f"t2i_r{k}": f"texts that find their image in the top {k}" for k in (1, 5, 10)},
    **{f"i2t_r{k}": f"images that find their text in the top {k}" for k in (1, 5, 10)},
}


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
