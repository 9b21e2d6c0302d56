"""The rows inside one JSON object: COCO, Karpathy's splits, columns of values, and images with their labels."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from burnish.errors import InputError
from burnish.readers.images import Extracted
from burnish.readers.names import SPLITS, is_image_name, quoted
from burnish.readers.nested import is_chat
from burnish.readers.table import Row, TextFile


def document_rows(
    text: TextFile, document: dict[str, Any], reading: int, stems: Collection[str]
) -> tuple[str, Iterator[Row]]:
    """With the name of the format. `stems` are those of the images nearby."""
    if reading > 1:
        if outlined := _outlined_rows(text, document):
            return "COCO outlines", outlined
        if classified := _classified_rows(document):
            return "COCO classes", classified
        if rows := _rows_by_image(document, stems) or _rows_by_class(document, stems) or _rows_without_names(document):
            return "JSON", ((0, row) for row in rows)
    return _document_rows(text, document)


def listed_row(cells: list[Any]) -> dict[str, Any]:
    """A row that is a list holds a conversation, or cells without names."""
    return {"messages": cells} if is_chat(cells) else numbered(cells)


def numbered(cells: list[Any]) -> dict[str, Any]:
    return {f"column {at}": cell for at, cell in enumerate(cells, 1)}


def _is_image(name: Any, stems: Collection[str]) -> bool:
    return is_image_name(name) or (isinstance(name, str) and name.rpartition("/")[2] in stems)


def _rows_by_image(document: dict[str, Any], stems: Collection[str]) -> list[dict[str, Any]]:
    """{"a1": "cat"}, or that under "labels" with numbers into "classes", as FiftyOne writes it."""
    inner, classes = document.get("labels"), document.get("classes")
    by_name = inner if isinstance(inner, dict) else document
    is_known = 2 * sum(_is_image(name, stems) for name in by_name) > len(by_name)
    # Rows may be keyed by numbers that some images happen to have as their names.
    cells = (item for row in by_name.values() if isinstance(row, dict) for item in row.items())
    has_own_image = any(
        ("image" in name.lower() or is_image_name(cell)) and "://" not in str(cell) for name, cell in cells
    )
    if not is_known or has_own_image:
        return []

    def named(label: Any) -> Any:
        if isinstance(label, list):
            return list(map(named, label))
        return (
            classes[label] if isinstance(classes, list) and type(label) is int and 0 <= label < len(classes) else label
        )

    column = "column 2" if by_name is document else "label"
    return [
        {"image": name} | (said if isinstance(said, dict) else {column: named(said)}) for name, said in by_name.items()
    ]


def _rows_by_class(document: dict[str, Any], stems: Collection[str]) -> list[dict[str, Any]]:
    """{"cat": ["1.jpg", ...], "dog": [...]}, or the same by split."""
    if len(document) < 2 or not all(
        type(names) is list and all(_is_image(name, stems) for name in names) for names in document.values()
    ):
        return []
    if any(re.search("(?i)image|mask", key) for key in document):  # columns
        return []
    column = "split" if all(key.lower() in SPLITS for key in document) else "label"
    return [{"image": name, column: key} for key, names in document.items() for name in names]


def _rows_without_names(document: dict[str, Any]) -> list[dict[str, Any]]:
    """{"labels": [["1.jpg", 3], ...]}, or a list like that for each split."""
    if not all(type(rows) is list and all(type(row) is list for row in rows) for rows in document.values()):
        return []
    if all(key.lower() in SPLITS for key in document):
        return [numbered(row) | {"split": key} for key, rows in document.items() for row in rows]
    return [numbered(row) for rows in document.values() for row in rows] if len(document) == 1 else []


def _classified_rows(document: dict[str, Any]) -> Iterator[Row] | None:
    """COCO's form with a class for the whole image, as iNaturalist and camera traps have it."""
    if not all(_is_rows(document.get(key)) for key in ("images", "annotations", "categories")):
        return None
    if any(each.get("bbox") or "caption" in each or "category_id" not in each for each in document["annotations"]):
        return None
    names = {str(each.get("id")): each.get("name", each.get("id")) for each in document["categories"]}
    labels: dict[str, list[Any]] = {}
    for each in document["annotations"]:
        labels.setdefault(str(each.get("image_id")), []).append(
            names.get(str(each["category_id"]), each["category_id"])
        )
    rows: list[Row] = [
        (0, {"image": image.get("file_name"), "label": labels.pop(str(image.get("id")), None)})
        for image in document["images"]
    ]
    rows += [
        (0, f'a class is given to the image_id {number}, which is not in "images". Remove it.') for number in labels
    ]
    return iter(rows)


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _document_rows(text: TextFile, document: dict[str, Any]) -> tuple[str, Iterator[Row]]:
    """Rows inside one object have no line of their own, and get line 0."""
    lists = {name: value for name, value in document.items() if _is_rows(value)}
    values = list(document.values())
    rows: list[Any]
    if "images" in lists and "annotations" in lists:
        return "COCO captions", _coco_rows(text, lists["images"], lists["annotations"])
    if "images" in lists and "sentences" in lists["images"][0]:
        return "Karpathy JSON", ((0, _karpathy_row(image)) for image in lists["images"])
    if lists and all(name.lower() in SPLITS for name in lists):
        rows = [row | {"split": name} for name, listed in lists.items() for row in listed]
    elif len(lists) == 1:
        rows = next(iter(lists.values()))
    elif lists:
        raise InputError(f"{text.path} holds several lists of rows: {quoted(lists)}. Save one list in a file.")
    elif document and all(map(is_image_name, document)):
        rows = [
            {"image": name} | (said if isinstance(said, dict) else {"column 2": said})
            for name, said in document.items()
        ]
    elif all(isinstance(document.get(key), list) for key in ("columns", "data")):  # pandas, orient="split"
        rows = [dict(zip(map(str, document["columns"]), cells)) for cells in document["data"] if type(cells) is list]
    elif values and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        rows = [dict(zip(document, cells)) for cells in zip(*values)]
    elif values and all(isinstance(value, dict) and all(map(str.isdigit, value)) for value in values):  # pandas
        rows = [{name: document[name].get(key) for name in document} for key in values[0]]
    elif len(values) > 1 and all(isinstance(value, dict) for value in values):
        rows = values
    else:
        rows = [document]
    return "JSON", ((0, row) for row in rows)


def _outlined_rows(text: TextFile, document: dict[str, Any]) -> Iterator[Row] | None:
    if not _is_rows(annotations := document.get("annotations")) or any("caption" in each for each in annotations or ()):
        return None
    from burnish.readers import polygons  # it needs numpy, which takes time to import

    if not polygons.is_coco_masks(document):
        return None
    drawn = polygons.coco_masks(document, str(text.path))
    return ((0, problem or {"image": name, "mask": Extracted(str(mask), name)}) for name, mask, problem in drawn)


def _coco_rows(text: TextFile, images: list[dict[str, Any]], annotations: list[dict[str, Any]]) -> Iterator[Row]:
    if not any("caption" in annotation for annotation in annotations):
        raise InputError(
            f"{text.path} is a COCO file without captions or outlines. Give one with those, or the images alone."
        )
    names = {str(image.get("id")): image.get("file_name") for image in images}
    for annotation in annotations:
        if name := names.get(str(annotation.get("image_id"))):
            yield 0, {"image": name, "caption": annotation.get("caption")}
        else:
            yield 0, f'a caption has the image_id {annotation.get("image_id")}, which is not in "images". Remove it.'


def _karpathy_row(image: dict[str, Any]) -> dict[str, Any]:
    name = "/".join(str(image[key]) for key in ("filepath", "filename") if image.get(key))
    return {"image": name, "caption": image.get("sentences"), "split": image.get("split")}
