"""Which column holds the image, the caption, the input and so on."""

import re
from dataclasses import dataclass
from typing import Any

from burnish.config.shared import DataSettings
from burnish.errors import InputError
from burnish.readers.images import Extracted
from burnish.readers.names import SPLITS, is_image_name, names_image, plain, quoted
from burnish.readers.record import ROLES, Kind
from burnish.readers.table import Table

# In order of preference, and spelt as `plain` leaves them.
_IMAGES = ("image", "images", "img", "imagepath", "imagefile", "imagefilename", "imagename", "imgpath", "imgname")
_MAYBE_IMAGES = ("filename", "filepath", "file", "path", "photo", "picture", "imageid", "id", "name")
_CAPTIONS = ("caption", "captions", "text", "txt", "description", "sentence", "sentences", "comment", "alttext")
_LABELS = ("label", "class", "classname", "category", "labelname", "cls", "target", "labels")
_QUESTIONS = (("question", "answer"), ("question", "answers"), ("query", "answer"), ("prompt", "response"))
_PAIRS = (
    *(("input", "target"), ("source", "target"), ("input", "output"), ("inputs", "targets"), ("src", "tgt")),
    *(("inputtext", "targettext"), ("sourcetext", "targettext"), *_QUESTIONS, ("prompt", "completion")),
    *(("text", "summary"), ("document", "summary"), ("article", "summary"), ("dialogue", "summary")),
    *(("article", "highlights"), ("instruction", "output"), ("instruction", "response"), ("text", "label")),
)
# Other columns keep their names, but for those that burnish looks up itself.
_EXTRAS = {"dbid": "db_id", "inputids": "input_ids"}
_USUAL = {*_IMAGES, *_MAYBE_IMAGES, *_CAPTIONS, *_LABELS, *_EXTRAS, *(name for pair in _PAIRS for name in pair)}


@dataclass
class Columns:
    kind: Kind
    roles: dict[str, list[str]]
    """The columns of each role. Only captions may have several."""
    renamed: dict[str, str]
    split: str | None
    tokenised: bool

    def describe(self) -> str:
        return ", ".join(f"{role} from {quoted(names)}" for role, names in self.roles.items()) or "token ids"


def _chosen(settings: DataSettings) -> dict[str, str]:
    return {role: name for role in ROLES if (name := getattr(settings, f"{role}_column"))}


def known_names(settings: DataSettings) -> set[str]:
    return (_USUAL - {"id", "name"}) | set(map(plain, _chosen(settings).values()))


def find_columns(table: Table, settings: DataSettings, *, complete: bool) -> Columns:
    """With `complete` false, as for inference, an image or an input is enough."""
    chooser = _Chooser(table, settings)
    renamed = {name: _EXTRAS[plain(name)] for name in table.columns if _EXTRAS.get(plain(name), name) != name}
    split = next((name for key in ("split", "set", "subset") for name in chooser.named(key)), None)
    values = chooser.values(split) if split else []
    if values and not any(str(value).strip().lower() in SPLITS for value in values):
        split = None
    elif split is None and table.file.lower().endswith((".jsonl", ".json", ".ndjson")):
        split = "split"  # it may first appear far down the file
    tokenised = {"input_ids", "labels"} <= {renamed.get(name, name) for name in table.columns}
    kind = chooser.for_images(complete) if chooser.find_image() else chooser.for_pairs(complete, tokenised)
    if kind == "pairs" and (unused := chooser.named("instruction") + chooser.named("context")):
        table.warnings.append(
            f"{table.file}: the model will not see {quoted(unused)}. If it should, join it to the input."
        )
    roles = {role: chooser.roles[role] for role in ROLES if role in chooser.roles}
    return Columns(kind, roles, renamed, split, tokenised and kind == "pairs")


def is_image_cell(value: Any) -> bool:
    """A file's name, an image's bytes, or the pair of them that Hugging Face datasets store."""
    if isinstance(value, dict):
        return isinstance(value.get("bytes"), bytes) or is_image_name(value.get("path"))
    return isinstance(value, bytes | Extracted) or names_image(value)


class _Chooser:
    def __init__(self, table: Table, settings: DataSettings) -> None:
        self.table = table
        self.by_plain_name: dict[str, list[str]] = {}
        for name in table.columns:
            self.by_plain_name.setdefault(plain(re.sub(r" \(\d+\)$", "", name)), []).append(name)
        self.roles: dict[str, list[str]] = {}
        for role, name in _chosen(settings).items():
            outer, _, inner = name.partition(".")
            nested = any(isinstance(value, dict) and inner in value for value in self.values(outer))
            found = [name] if name in table.columns or nested else self.named(plain(name))
            if found:
                self.roles[role] = found[:1]
            elif settings.requires_column(f"{role}_column"):
                raise self.refusal(f'has no column "{name}", which data.{role}_column names', "Correct the setting.")

    def refusal(self, problem: str, cure: str) -> InputError:
        names = []
        for name in self.table.columns:
            value = self.table.sample[0].get(name)
            names += [f"{name}.{inner}" for inner in value] if isinstance(value, dict) else [name]
        return InputError(f"{self.table.file} {problem}. Its columns are {quoted(names, 30)}. {cure}")

    def values(self, name: str) -> list[Any]:
        return [value for row in self.table.sample if (value := row.get(name)) not in (None, "")]

    def is_free(self, name: str) -> bool:
        return not any(name in names for names in self.roles.values())

    def named(self, key: str) -> list[str]:
        return list(filter(self.is_free, self.by_plain_name.get(key, ())))

    def take(self, role: str, keys: tuple[str, ...]) -> bool:
        for key in keys:
            if role not in self.roles and (names := self.named(key)):
                # JSON rows may spell a key in two ways. Two such columns in one row are a real choice.
                if role != "caption" and any(sum(name in row for name in names) > 1 for row in self.table.sample):
                    raise self.refusal(f'has two columns called "{names[0]}"', "Rename or remove one.")
                self.roles[role] = names
        return role in self.roles

    def take_pair(self, first: str, second: str, pairs: tuple[tuple[str, str], ...]) -> bool:
        for one, other in pairs:
            if (first in self.roles or self.named(one)) and (second in self.roles or self.named(other)):
                return self.take(first, (one,)) and self.take(second, (other,))
        return False

    def find_image(self) -> bool:
        if "image" in self.roles or self.roles.keys() & {"input", "target"}:
            return "image" in self.roles
        usual = [name for key in (*_IMAGES, *_MAYBE_IMAGES) for name in self.named(key)]
        # Texts may well end in a file's name, so a usual name for a text outweighs the content.
        others = [name for name in self.table.columns if plain(name) not in _USUAL and self.is_free(name)]
        for name in usual + others:
            values = self.values(name)
            if sum(map(is_image_cell, values)) > len(values) / 2 and "://" not in str(values[0])[:10]:
                if name in others and any(self.named(one) and self.named(other) for one, other in _PAIRS[:7]):
                    continue
                self.roles["image"] = [name]
                return True
        if any(self.values(name) for key in _IMAGES for name in self.named(key)) and self.take("image", _IMAGES):
            return True
        # Names without an extension, where the other columns cannot be a pair of texts.
        is_pairs = any(self.named(one) and self.named(other) for one, other in _PAIRS)
        has_text = any(map(self.named, ("caption", "captions", *_LABELS[:5])))
        return has_text and not is_pairs and self.take("image", _MAYBE_IMAGES)

    def for_images(self, complete: bool) -> Kind:
        if "caption" not in self.roles:
            if self.take_pair("question", "answer", (*_QUESTIONS, ("input", "target"), ("input", "output"))):
                self._take_label()
                return "questions"
            if self.take("question", ("question",)) and complete:
                raise self.refusal("has questions but no answers", "Name their column with --data.answer_column.")
        self._take_label()
        numbered = [name for name in self.table.columns if re.fullmatch(r"(caption|sentence)\d+", plain(name))]
        if not self.take("caption", tuple(filter(self._may_be_captions, _CAPTIONS))) and numbered:
            self.roles["caption"] = numbered
        if self.roles.keys() == {"image"}:
            self._by_content(complete)
        return "captions" if "caption" in self.roles else "images"

    def _may_be_captions(self, key: str) -> bool:
        """Beside labels, a mostly empty column holds remarks."""
        filled = sum(len(self.values(name)) for name in self.named(key))
        return "label" not in self.roles or 2 * filled > len(self.table.sample)

    def _take_label(self) -> None:
        def is_single(key: str) -> bool:
            return not any(isinstance(value, list | dict) for name in self.named(key) for value in self.values(name))

        self.take("label", tuple(filter(is_single, _LABELS)))

    def _by_content(self, complete: bool) -> None:
        """With no usual name to go by, a column of sentences is the caption, and a lone unnamed one the label."""
        free = list(filter(self.is_free, self.table.columns))
        prose = [name for name in free if _is_prose(self.values(name))]
        if len(prose) == 1:
            self.roles["caption"] = prose
        elif prose and complete:
            raise self.refusal("has several columns of sentences", "Name the captions with --data.caption_column.")
        elif free in (["column 1"], ["column 2"]):
            self.roles["label"] = free
        elif complete and (unused := [name for name in free if plain(name) != "split"]):
            self.table.warnings.append(
                f"{self.table.file}: no column is read as labels or captions. If one of {quoted(unused)} is, "
                "name it with --data.label_column or --data.caption_column."
            )

    def for_pairs(self, complete: bool, tokenised: bool) -> Kind:
        for given, role in (("question", "input"), ("answer", "target")):
            if given in self.roles:
                self.roles.setdefault(role, self.roles.pop(given))
        if self.take_pair("input", "target", _PAIRS):
            if tokenised:
                texts = quoted(self.roles["input"] + self.roles["target"])
                self.table.warnings.append(
                    f'{self.table.file}: the stored "input_ids" and "labels" are not used, as the texts in {texts} '
                    "are tokenised afresh. To train on the ids, remove the columns of text."
                )
            return "pairs"
        if tokenised and not self.roles:
            return "pairs"
        has_input = self.take("input", tuple(one for one, _ in _PAIRS))
        has_target = self.take("target", tuple(other for _, other in _PAIRS))
        if has_input and (has_target or not complete):
            return "pairs"
        if not complete and len(self.table.columns) == 1:
            self.roles = {"input": self.table.columns}
            return "pairs"
        raise self.refusal(
            "has neither a column of images nor a usual pair of texts, such as input and target",
            "Name them with --data.input_column and --data.target_column, or with --data.image_column. "
            "If those are not names, add a header row.",
        )


def _is_prose(values: list[Any]) -> bool:
    texts = [value[0] if isinstance(value, list) and value else value for value in values]
    return sum(isinstance(text, str) and text.strip().count(" ") >= 2 for text in texts) > len(texts) / 2
