"""Files that belong to an image by their names: its mask or its caption, beside it or in a twin folder."""

import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache

from PIL import Image, ImageChops

from burnish.readers.inventory import Inventory, Parts
from burnish.readers.names import SPLITS, is_image_folder, plain, split_of_file

_MASK_FOLDER = re.compile(
    r"(?i)masks?|(?<!un)label(?!l?ed)s?|annot(?!ated)(?:ations?)?|ground.?truths?|segment(?:ation)?s?|trimaps?|manual"
    r"|pixelmaps?|semantic|gt(?:fine|coarse)|(?<![a-z])(?:gts?|segs?|anns?|annos?|targets?)(?![a-z])"
)
_SPLITS = "|".join(sorted(SPLITS, key=len, reverse=True))
_WORDS = r"masks?|labels?|gt|gtfine|gtcoarse|seg|segmentation|annotation|anno|groundtruth|manual\d?"
_MASK_ENDING = re.compile(rf"(?i)(?:^|[-_. ])(?:{_WORDS})(?:[-_.][a-z]+|_\d)*$|(?<=\d)mask$|_[Lm]$")
_MASK_START = re.compile(rf"(?i)^(?:{_WORDS})(?:[-_. ]|(?=\d))")
_FILLERS = re.compile(r"(?<![a-z])(?:images?|img|sat|leftimg8bit|rgb|raw|input|training|test)(?![a-z])|_0000$")
_SPLIT_WORD = re.compile(rf"(?i)^(?:{_SPLITS})[-_ ]?|[-_ ](?:{_SPLITS})$")
_PHOTO_FOLDER = re.compile(r"(?i)image|img|photo")
_NOT_CLASSES = re.compile(r"(?i)object|instance|colou?r|panoptic|vis|preview|overlay|parts")
_LOSSLESS = (".png", ".tif", ".tiff", ".bmp", ".gif", ".pgm", ".pbm")
_LOOKED_AT = 5
_FEW_COLOURS = 64


def is_mask_folder(name: str) -> bool:
    return bool(_MASK_FOLDER.search(name))


def is_mask_name(name: str) -> bool:
    return bool(_split_mark(name.rpartition(".")[0])[1])


def looks_like_mask(path: str) -> bool:
    """It has few colours, or is mostly flat, as a mask is even after JPEG."""
    try:
        with Image.open(path, formats=("PNG", "JPEG", "TIFF", "BMP", "GIF", "PPM", "WEBP")) as image:
            if image.mode in ("1", "P") or image.convert("RGB").getcolors(_FEW_COLOURS):
                return True
            grey = image.convert("L")
    except Exception:  # The check says what is wrong with the file, whichever role it gets.
        return False
    return ImageChops.difference(grey, ImageChops.offset(grey, 1)).histogram()[0] > 0.7 * grey.width * grey.height


def _split_mark(name: str) -> tuple[str, str]:
    """A stem without the part that marks a mask, and that part."""
    start, ending = _MASK_START.match(name), _MASK_ENDING.search(name)
    if found := start if start and not (ending and ending.start()) else ending:
        return name[: found.start()] + name[found.end() :], found[0]
    return name, ""


def _split_in(name: str) -> str | None:
    return split_of_file(name) or SPLITS.get(plain(_MASK_FOLDER.sub("", name)))  # "trainannot"


@lru_cache(maxsize=4096)
def _place(folders: Parts) -> Parts:
    """What twin folders have in common: "images/train" and "train_masks" are both "train"."""
    names = (_split_in(name) or ("" if is_mask_folder(name) or is_image_folder(name) else name) for name in folders)
    return tuple(filter(None, names))


def _unique(files: Iterable[Parts], key: Callable[[Parts], Hashable]) -> dict[Hashable, Parts | None]:
    by_key: dict[Hashable, Parts | None] = {}
    for parts in files:
        name = key(parts)
        by_key[name] = None if name in by_key else parts
    return by_key


def match(images: list[Parts], others: list[Parts]) -> dict[Parts, Parts]:
    """Each image's file among the others: by name and place, or by name alone where no other file has that name."""

    def name(parts: Parts) -> str:
        return _split_mark(re.sub(r"(?i)(\.(jpe?g|png))?\.\w+$", "", parts[-1]))[0].casefold()

    def loose(parts: Parts) -> str:
        return " ".join(re.findall(r"[^\W_]+", _FILLERS.sub("", name(parts))))

    def splits(parts: Parts) -> set[str]:
        return set(_place(parts[:-1])) & set(SPLITS.values())

    pairs: dict[Parts, Parts] = {}
    keys: list[Callable[[Parts], Hashable]] = [
        lambda parts: (parts[:-1], name(parts)),
        lambda parts: (_place(parts[:-1]), name(parts)),
        lambda parts: (_place(parts[:-1]), loose(parts)),
        lambda parts: (*sorted(splits(parts)), name(parts)),
        name,
    ]
    taken: set[Parts] = set()
    for key in keys:
        if len(pairs) in (len(images), len(others)):
            break
        by_key = _unique(images, key)
        for value, other in _unique(others, key).items():
            image = by_key.get(value)
            if not image or not other or image in pairs or other in taken:
                continue
            if not splits(image) or not splits(other) or splits(image) & splits(other):
                pairs[image] = other
                taken.add(other)
    return pairs


@dataclass(eq=False)
class MaskSet:
    name: str
    """Their folder, or the ending of their names."""
    files: list[Parts]
    of_image: dict[Parts, Parts] = field(default_factory=dict)


def find_masks(inventory: Inventory, images: list[Parts], wanted: str | None) -> list[MaskSet]:
    """The sets of masks among the image files."""
    sets = _named_sets(images, wanted) or _unnamed_sets(images)
    marked = {parts for each in sets for parts in each.files}
    photos = [parts for parts in images if parts not in marked]
    for each in sets:
        each.of_image = match(photos, each.files) if photos else {}
    return [each for each in sets if is_wanted(each, wanted) or _are_masks(inventory, each, photos)]


def likeliest_masks(sets: list[MaskSet], wanted: str | None) -> list[MaskSet]:
    """Those that hold classes, as opposed to instances, pictures for people, or a few second opinions."""
    if asked := [each for each in sets if is_wanted(each, wanted)]:
        return [each for each in asked if plain(each.name) == plain(wanted or "")] or asked
    best = [each for each in sets if not _NOT_CLASSES.search(each.name)] or sets
    best = [each for each in best if "trainid" in plain(each.name)] or best  # Cityscapes' classes for training
    largest = max(best, key=lambda each: len(each.of_image)).of_image if best else {}
    return [e for e in best if 2 * len(e.of_image) > len(largest) or largest.keys().isdisjoint(e.of_image)]


def is_wanted(masks: MaskSet, wanted: str | None) -> bool:
    return bool(wanted and masks.of_image) and plain(wanted or "") in plain(masks.name)


def _named_sets(images: list[Parts], wanted: str | None) -> list[MaskSet]:
    folders = {parts[:-1] for parts in images}
    shared = set.intersection(*map(set, folders)) if folders else set()

    def mask_folder(names: Parts) -> str:
        for name in reversed(names):
            if name not in shared and (is_mask_folder(name) or name == wanted):
                return name if name == wanted else _SPLIT_WORD.sub("", name) or name
            if _PHOTO_FOLDER.search(name):
                break
        return ""

    of_folder = {names: mask_folder(names) for names in folders}
    sets: dict[str, MaskSet] = {}
    for parts in images:
        folder, mark = of_folder[parts[:-1]], _split_mark(parts[-1].rpartition(".")[0])[1]
        if folder or mark:
            name = f"{folder}/*{mark}" if folder and mark else folder or mark
            sets.setdefault(name, MaskSet(name, [])).files.append(parts)
    return list(sets.values())


def _unnamed_sets(images: list[Parts]) -> list[MaskSet]:
    """Candidates that only their content can confirm: PNG files beside JPEG files, or in a folder beside images/."""
    lossless = [parts for parts in images if parts[-1].lower().endswith(_LOSSLESS)]
    if not lossless:
        return []
    lossy = {(parts[:-1], parts[-1].rpartition(".")[0]) for parts in set(images).difference(lossless)}
    if beside := [parts for parts in lossless if (parts[:-1], parts[-1].rpartition(".")[0]) in lossy]:
        return [MaskSet("*" + beside[0][-1][-4:], beside)]
    folders = {parts[: depth + 1] for parts in {parts[:-1] for parts in images} for depth in range(len(parts))}
    parents = {parts[:-1] for parts in folders if plain(parts[-1]) in ("image", "images", "img", "imgs")}
    sets: dict[str, MaskSet] = {}
    for parts in lossless if parents else ():
        name = next((parts[depth] for depth in range(len(parts) - 1) if parts[:depth] in parents), "images")
        if not _PHOTO_FOLDER.search(name):
            sets.setdefault(name, MaskSet(name, [])).files.append(parts)
    return list(sets.values())


def _are_masks(inventory: Inventory, masks: MaskSet, photos: list[Parts]) -> bool:
    """A name is not enough: "mask" may be a class of faces, and "gt" the sharp twins of blurred photos."""

    def look_so(files: list[Parts]) -> bool:
        some = files[:: max(1, len(files) // _LOOKED_AT)][:_LOOKED_AT]
        return 2 * sum(looks_like_mask(inventory.path(parts)) for parts in some) > len(some)

    is_named = is_mask_folder(masks.name) or is_mask_name(f"x{masks.name}.png")
    partners = list(masks.of_image) or photos
    beside_photos = bool(partners) and any(map(_PHOTO_FOLDER.search, partners[0][:-1]))
    if 2 * len(masks.of_image) < len(masks.files):
        return is_named and beside_photos and look_so(masks.files) and not look_so(partners)
    if beside_photos and re.search("(?i)mask|label|annot|segment", masks.name):
        return True
    return look_so(masks.files) and (is_named or not look_so(partners))
