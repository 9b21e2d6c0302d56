"""Which rows to set aside for validation when the user brings none."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

MIN_TRAIN = 2


def choose_held_out(groups: Sequence[str], labels: Sequence[str | None] | None, share: float, seed: int) -> set[str]:
    """Pick whole groups, from each class alike. The choice depends on content and seed, not on the rows' order."""
    salt = f"{seed}:"

    def rank(group: str) -> bytes:
        return hashlib.sha256((salt + group).encode(errors="surrogatepass")).digest()[:8]

    distinct = set(groups)
    if len(distinct) < 2:
        return set()
    wanted = max(1, min(round(share * len(distinct)), len(distinct) - MIN_TRAIN))
    if labels is None:
        return set(sorted(distinct, key=rank)[:wanted])

    classes: dict[str, set[str]] = defaultdict(set)
    for group, label in dict(sorted(zip(groups, (label or "" for label in labels)))).items():
        classes[label].add(group)
    held: set[str] = set()
    for members in classes.values():
        count = min(max(1, round(share * len(members))), len(members) - 1)
        held.update(sorted(members, key=rank)[:count])
    # With a few examples in each of many classes, one from each would be far more than the share.
    most = max(1, min(max(2 * wanted, len(distinct) // 4), len(distinct) - MIN_TRAIN))
    return set(sorted(held, key=rank)[:most] if held else sorted(distinct, key=rank)[:wanted])
