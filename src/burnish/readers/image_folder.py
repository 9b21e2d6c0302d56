"""A folder of images: nested or by class, with or without splits, with or without a caption file beside each."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from itertools import islice
from pathlib import Path

from burnish.errors import InputError
from burnish.readers.names import counted, quoted, split_of_folder
from burnish.readers.record import BadRow, Dataset, Kind, Record
from burnish.readers.table import TextFile

CAPTION_SUFFIXES = (".txt", ".caption")
_UNREAD_SUFFIXES = (
    ".dcm",
    ".nii",
    ".svs",
    ".ndpi",
    ".dng",
    ".cr2",
    ".cr3",
    ".nef",
    ".arw",
    ".jxl",
    ".psd",
    ".svg",
    ".exr",
)
_NUMBERS = re.compile(rb"[\d\s.,e-]*")  # Such as the boxes of a detection data set.

Parts = tuple[str, ...]


def stem(parts: Parts) -> Parts:
    return (*parts[:-1], parts[-1].rpartition(".")[0])


def caption_files(images: list[Parts], files: list[Parts]) -> dict[Parts, Parts]:
    """Each image's caption file: x.txt, x.jpg.txt or x.caption."""
    texts = {stem(parts): parts for parts in files if parts[-1].lower().endswith(CAPTION_SUFFIXES)}
    return {image: text for image in images if texts and (text := texts.get(stem(image)) or texts.get(image))}


def add_images(dataset: Dataset, root: Path, images: list[Parts], files: list[Parts], classes: Collection[str]) -> None:
    """`classes` are the training data's, by which a lone folder of validation images is known to be a class."""
    captions = caption_files(images, files)
    if len(captions) < len(images) / 2:
        if captions:
            dataset.warnings.append(
                f"Only {len(captions):,} of the {len(images):,} images in {root} have a caption file beside them, "
                "so captions are not used. Add the rest, or move the images without one away."
            )
        captions = {}
    elif all(_NUMBERS.fullmatch(_start(root.joinpath(*parts))) for parts in islice(captions.values(), 20)):
        dataset.warnings.append(f"The text files beside the images in {root} hold no words, and are not used.")
        captions = {}
    if others := [parts[-1] for parts in files if parts[-1].lower().endswith(_UNREAD_SUFFIXES)]:
        dataset.warnings.append(
            f"Left out, being in a format that burnish does not read: {counted(len(others), 'file')} in {root}, "
            f"such as {others[0]}. Convert such files to PNG."
        )
    kind: Kind = "captions" if captions else "images"
    places = _places(dataset, root, {parts[:-1] for parts in images})
    labels = {} if captions else _labels({rest for _, rest in places.values()}, classes)
    layout = "images with a caption file beside each" if captions else "a folder for each class" if labels else "images"
    dataset.sources.append(f"{root}: {layout}")
    guesses: list[str] = []
    absolute = os.path.abspath(root)
    for parts in images:
        if parts[:-1] not in places:
            continue
        name, rest = places[parts[:-1]]
        split, path = dataset.split(name, kind), os.path.join(absolute, *parts)
        if not captions:
            split.records.append(Record(image=path, label=labels.get(rest), file=path, name=path))
        elif parts not in captions:
            split.records.append(Record(image=path, file=path, name=path))
        else:
            file = root.joinpath(*captions[parts])
            try:
                text = TextFile(file)
                lines = [(number, line.strip()) for number, line in text.lines() if line.strip()] or [(1, "")]
            except InputError as error:
                split.bad_rows.append(BadRow(path, 0, f"its caption cannot be read. {error}"))
                continue
            guesses += text.warnings
            split.records += [Record(path, caption, file=str(file), line=line, name=path) for line, caption in lines]
    dataset.warnings += guesses[:1]


def _start(path: Path) -> bytes:
    with suppress(OSError), open(path, "rb") as file:
        return file.read(1000)
    return b""


def _places(dataset: Dataset, root: Path, folders: set[Parts]) -> dict[Parts, tuple[str, Parts]]:
    """Each folder's split, and its path without the part that names the split."""
    for depth in range(min(4, max(map(len, folders)))):
        splits = {parts: split_of_folder(parts[depth]) if depth < len(parts) else None for parts in folders}
        found = set(splits.values())
        # Among "bus" and "car", a lone "train" is a class, unless it holds classes and they do not.
        nested = {parts[depth] for parts in folders if len(parts) > depth + 1 and not splits[parts]}
        inside = {parts[depth + 1] for parts in folders if len(parts) > depth + 1 and splits[parts] == "train"}
        beside = {parts[depth + 1] for parts in folders if len(parts) > depth + 1 and not splits[parts]}
        holds_classes = len(inside) > 1 and (not nested or (len(nested) == 1 and beside <= inside))
        if None not in found or ("train" in found and len(found) > 2) or holds_classes:
            if left := sorted({os.path.join(root, *parts[: depth + 1]) for parts in folders if not splits[parts]}):
                dataset.warnings.append(
                    f"Images in {counted(len(left), 'folder')} belong to no split, and are left out: {quoted(left, 3)}."
                )
            return {parts: (name, parts[:depth] + parts[depth + 1 :]) for parts, name in splits.items() if name}
    return {parts: ("train", parts) for parts in folders}


def _labels(folders: set[Parts], classes: Collection[str]) -> dict[Parts, str]:
    """A class is the first folder in which the images' paths differ."""
    for depth in range(max(map(len, folders))):
        labels = {parts: parts[depth] for parts in folders if depth < len(parts)}
        names = set(labels.values())
        if any(name in classes for name in names) or len(names) > 1:
            return labels
    return {}
