"""What the folders of images are: splits, classes, or just the parts of a download."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import takewhile

from burnish.config.shared import DataSettings
from burnish.readers.inventory import Parts
from burnish.readers.names import is_image_folder, quoted, split_of_folder, words

_PART_WORDS = {"part", "batch", "chunk", "shard", "disk", "vol", "volume", "folder", "dir", "fold", "archive"}
_NUMBERED_CLASS = re.compile(r"(?i)(n|c|class|cls|label|category|grade|level|stage|type|digit)[-_ ]?\d+")
_NO_CLASS = re.compile(r"(?i)images?|imgs?|unlabell?ed|test|val")


def find_classes(
    folders: set[Parts], settings: DataSettings, classes: Collection[str]
) -> tuple[dict[Parts, str], str | None]:
    """A class is the first folder in which the paths differ, or the innermost of a tree. With a note on any doubt."""
    if level := settings.class_level:
        start = shared_depth(folders) if len(folders) > 1 else 0
        return {parts: parts[: start + level][-1] for parts in folders if len(parts) > start}, None
    if settings.reading == 1:
        return _outermost(folders, classes), None
    kept, note = _without_parts(folders), None
    chosen, inner = _outermost(set(kept.values()), classes), _innermost(set(kept.values()))
    known = [len(set(each.values()).intersection(classes)) for each in (chosen, inner)]
    outermost = sorted(set(chosen.values()))
    if known[1] > known[0] or (not known[0] and _is_tree(chosen, inner)):
        note = (
            f"The class folders are nested, and the innermost name the classes. For the {len(outermost):,} outermost, "
            "give --data.class_level 1."
        )
        chosen = inner
    elif shared := _in_every_class(chosen):
        note = (
            f"The classes are {quoted(outermost, 4)}, each of which holds {quoted(shared, 4)}. If those are the "
            "classes, give --data.class_level 2."
        )
    return {parts: chosen[rest] for parts, rest in kept.items() if rest in chosen}, note


def unsorted_splits(places: Iterable[tuple[str, Parts]], labels: dict[Parts, str]) -> set[str]:
    """Beside classes to train on, those that have all their images in one folder, such as val/images."""
    found: dict[str, set[str | None]] = {}
    for split, rest in places:
        found.setdefault(split, set()).add(labels.get(rest))
    trained = found.pop("train", set()) - {None}
    lone = {split: names.pop() for split, names in found.items() if len(names) == 1 and len(trained) > 1}
    return {split for split, name in lone.items() if not name or (name not in trained and _NO_CLASS.fullmatch(name))}


def _in_every_class(labels: dict[Parts, str]) -> list[str]:
    """The folders that all classes hold, as all the domains of a data set hold its classes."""
    inside: dict[str, set[str]] = {}
    for parts, label in labels.items():
        inside.setdefault(label, set()).update(parts[parts.index(label) + 1 :][:1])
    shared = sorted(set.intersection(*inside.values())) if len(inside) > 1 else []
    return shared if len(shared) > 1 else []


def shared_depth(folders: set[Parts]) -> int:
    return sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, zip(*folders)))


def find_places(folders: set[Parts]) -> dict[Parts, tuple[str, Parts]]:
    """Each folder's split, and its path without the part that names the split."""
    for depth in range(min(4, max(map(len, folders), default=0))):
        splits = {parts: split_of_folder(parts[depth]) if depth < len(parts) else None for parts in folders}
        found = set(splits.values())
        # Among "bus" and "car", a lone "train" is a class, unless it holds classes and they do not.
        nested = {parts[depth] for parts in folders if len(parts) > depth + 1 and not splits[parts]}
        inside = {parts[depth + 1] for parts in folders if len(parts) > depth + 1 and splits[parts] == "train"}
        beside = {parts[depth + 1] for parts in folders if len(parts) > depth + 1 and not splits[parts]}
        holds_classes = len(inside) > 1 and (not nested or (len(nested) == 1 and beside <= inside))
        if None not in found or ("train" in found and len(found) > 2) or holds_classes:
            return {parts: (name, parts[:depth] + parts[depth + 1 :]) for parts, name in splits.items() if name}
    return {parts: ("train", parts) for parts in folders}


def without_repeats(places: dict[Parts, tuple[str, Parts]]) -> dict[Parts, tuple[str, Parts]]:
    """An archive that is unpacked into a folder of its own name gives train/train/cat."""
    rests: dict[str, set[Parts]] = {}
    for split, rest in places.values():
        rests.setdefault(split, set()).add(rest)
    repeats = {}
    for split, each in rests.items():
        shared = min(each)[: shared_depth(each)]
        # A split with no other folder may hold the class "train" alone.
        is_repeat = len(each) > 1 or split != "train"
        repeats[split] = {at for at, name in enumerate(shared) if is_repeat and split_of_folder(name) == split}
    return {
        folder: (split, tuple(name for at, name in enumerate(rest) if at not in repeats[split]))
        for folder, (split, rest) in places.items()
    }


def are_classes(names: Collection[str]) -> bool:
    """As opposed to folders such as patient1 and patient2."""
    return len({name if _NUMBERED_CLASS.fullmatch(name) else re.sub(r"\d+", "", name) or name for name in names}) > 1


def _without_parts(folders: set[Parts]) -> dict[Parts, Parts]:
    """Folders such as images_001 and part2 hold the parts of a download, and are no classes."""

    def is_part(name: str) -> bool:
        named = words(name)
        is_numbered = bool(re.search(r"\d$", name)) and bool(named)
        return is_numbered and (named[-1] in _PART_WORDS or (is_image_folder(named[-1]) and named[-1] != "data"))

    return {parts: tuple(name for name in parts if not is_part(name)) for parts in folders}


def _outermost(folders: set[Parts], classes: Collection[str]) -> dict[Parts, str]:
    for depth in range(max(map(len, folders), default=0)):
        labels = {parts: parts[depth] for parts in folders if depth < len(parts)}
        names = set(labels.values())
        if any(name in classes for name in names) or len(names) > 1:
            return labels
    return {}


def _innermost(folders: set[Parts]) -> dict[Parts, str]:
    """A name that several branches have goes with its parent's, as "church/indoor" does."""
    counts = Counter(parts[-1] for parts in folders if parts)
    return {parts: "/".join(parts[-1 - (counts[parts[-1]] > 1) :]) for parts in folders if parts}


def _is_tree(outer: dict[Parts, str], inner: dict[Parts, str]) -> bool:
    """Its leaves have names of their own. Folders for patients, days or views are numbered, or come in every class."""
    leaves = [name for parts, name in inner.items() if name != outer.get(parts, name)]
    own = [name for name in leaves if not re.search(r"[\d/]", name) and not is_image_folder(name)]
    return len(own) > max(len(inner) / 2, 0.7 * len(leaves)) and len(inner) > len(set(outer.values()))
