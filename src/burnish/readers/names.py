"""What the name of a file, a folder or a column says."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

DICOM_SUFFIXES = (".dcm", ".dicom")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".heic", ".heif", ".hif"),
    *(".tif", ".tiff", ".bmp", ".gif", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm"),
    *DICOM_SUFFIXES,
)
SPLITS = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
LIKE_ANNOTATION = re.compile(r"(?i)annot|label(?!_?(map|names))|caption|box|tags|truth|mask|question|answer|split")

_JUNK = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini"}
_IMAGE_FOLDER = re.compile(r"(?i)image|img|photo|picture|pics|tiles|jpe?g|png|data|files")
_LANGUAGES = re.compile(
    r"ar|bn|cs|da|de|el|en|es|fa|fi|fr|he|hi|hu|it|ja|ko|nl|pl|pt|ro|ru|sv|sw|th|tr|uk|vi|zh|eng|deu|fra|spa"
    r"|english|german|french|spanish|italian|portuguese|dutch|russian|chinese|japanese|arabic|hindi"
)
_SPLIT_HINTS = {
    "train": re.compile(r"train(ing)?(set|data|list|labels|val|aug)"),
    "val": re.compile(r"(val|valid|dev)(set|data|list|labels)|validate"),
    "test": re.compile(r"test(set|data|list|labels)|(news|dev)test|tst"),
}
_SPLIT_FILLERS = {"set", "data", "images", "image", "img", "imgs", "split", "seg"}


def is_image_name(value: object) -> bool:
    return isinstance(value, str) and value.rstrip().lower().endswith(IMAGE_SUFFIXES)


def names_image(cell: object) -> bool:
    return isinstance(cell, str) and is_image_name(without_caption_number(cell))


def without_caption_number(name: str) -> str:
    """Flickr8k writes an image's third caption against "dog.jpg#2"."""
    return re.sub(r"#\d+\s*$", "", name) if "#" in name else name


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in _JUNK


def is_image_folder(name: str) -> bool:
    return bool(_IMAGE_FOLDER.search(name))


def is_unnamed(column: str) -> bool:
    return bool(re.fullmatch(r"column \d+", column))


def is_language(name: str) -> bool:
    return bool(_LANGUAGES.fullmatch(name.lower()))


def plain(name: str) -> str:
    """A column's name without case, spaces or punctuation: "File Name", "file_name" and "fileName" are one."""
    return re.sub(r"[\W_]+", "", name).casefold()


def words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def split_of_file(name: str) -> str | None:
    """The split in "captions_val2017.json" or "Flickr_8k.devImages.txt"."""
    found = {SPLITS[word] for word in words(name) if word in SPLITS}
    return found.pop() if len(found) == 1 else None


@lru_cache(maxsize=4096)
def split_of_folder(name: str) -> str | None:
    """The split in "Train", "val2017" or "test_images", but not in a class such as "test tube"."""
    telling = [word for word in words(name) if word not in _SPLIT_FILLERS]
    return SPLITS.get(telling[0]) if len(telling) == 1 else None


def split_of_path(parts: Sequence[str]) -> str | None:
    return next(filter(None, map(split_of_folder, reversed(parts[:-1]))), None) or split_of_file(parts[-1])


def splits_of(files: list[tuple[str, ...]], reading: int) -> dict[tuple[str, ...], str | None]:
    """A name such as "trainset.csv", "trainval.txt" or "newstest2014.en" counts where no file is plainly named."""
    splits = {parts: split_of_path(parts) for parts in files}
    taken = set(splits.values())
    for parts in files if reading > 1 else ():
        if not splits[parts] and (hinted := _split_hinted_by(parts[-1])) not in taken:
            splits[parts] = hinted
    return splits


def _split_hinted_by(name: str) -> str | None:
    found = {split for word in words(name) for split, hint in _SPLIT_HINTS.items() if hint.fullmatch(word)}
    return found.pop() if len(found) == 1 else None


def quoted(names: Iterable[object], most: int = 12) -> str:
    """Names for a message, cut to a readable length."""
    texts = [str(name) for name in names]
    shown = ", ".join(f'"{text if len(text) <= 60 else text[:57] + "..."}"' for text in texts[:most])
    return shown + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"
