"""Giving a table's columns their roles. `Chooser` goes by names, and `ContentChooser` adds what the cells show."""

import re
import shlex
from pathlib import Path
from typing import Any

from burnish.config.shared import DataSettings
from burnish.errors import InputError
from burnish.readers.cells import as_flag, as_list, is_image_cell, is_prose
from burnish.readers.ledger import Use, left_out
from burnish.readers.locate import WideFinder
from burnish.readers.names import is_image_name, is_language, plain, quoted, split_of_file, words
from burnish.readers.pairing import is_mask_folder
from burnish.readers.record import ROLES, Kind, TwoReadings
from burnish.readers.table import SAMPLE_ROWS, Table
from burnish.readers.templates import Template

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
EXTRAS = {"dbid": "db_id", "inputids": "input_ids"}
_USUAL = {*_IMAGES, *_MAYBE_IMAGES, *_CAPTIONS, *_LABELS, *EXTRAS, *(name for pair in _PAIRS for name in pair)}

_MORE_LABELS = (
    *("tags", "tag", "classes", "categories", "classid", "labelid", "categoryid", "classlabel", "targets", "choice"),
    *("findinglabels", "attributeids", "finelabel", "diagnosis", "dx", "species", "breed", "genres", "genre", "y"),
)
_INPUTS = (
    *(one for one, _ in _PAIRS),
    *("body", "content", "context", "original", "problem", "code", "transcript", "complex", "incorrect", "sentence"),
)
_TARGETS = (
    *(other for _, other in _PAIRS),
    *("abstract", "headline", "title", "translation", "reference", "references", "solution", "simple", "correction"),
    *("corrected", "reply", "tldr", "paraphrase"),
)
# The words of columns that describe an image or a row without being its class.
_ABOUT = {
    *("patient", "slide", "subject", "study", "group", "video", "scanner", "camera", "stain", "site", "source", "twin"),
    *("width", "height", "size", "fold", "kfold", "split", "set", "subset", "train", "valid", "val", "test", "usage"),
    *("license", "licence", "author", "photographer", "user", "annotator", "date", "time", "year", "url", "index"),
    *("difficult", "truncated", "occluded", "iscrowd", "status", "format", "age", "sex", "gender", "batch", "frame"),
}
_BOXES = {"xmin", "x1", "bbox", "box", "boxes", "bboxx1", "left", "x", "xcenter", "rectanglelabels", "encodedpixels"}
_TEMPLATED = ("input", "target", "caption")


def chosen_columns(settings: DataSettings) -> dict[str, str]:
    return {role: name for role in ROLES if (name := getattr(settings, f"{role}_column"))}


def chosen_templates(settings: DataSettings) -> dict[str, Template]:
    return {role: Template.parse(text) for role in _TEMPLATED if (text := getattr(settings, f"{role}_template"))}


def known_names(settings: DataSettings) -> set[str]:
    in_templates = [name for template in chosen_templates(settings).values() for name in template.columns]
    return (_USUAL - {"id", "name"}) | set(map(plain, (*chosen_columns(settings).values(), *in_templates)))


class Chooser:
    def __init__(self, table: Table, settings: DataSettings) -> None:
        self.table = table
        self.by_plain_name: dict[str, list[str]] = {}
        for name in table.columns:
            self.by_plain_name.setdefault(plain(re.sub(r" \(\d+\)$", "", name)), []).append(name)
        self.roles: dict[str, list[str]] = {}
        self.templates: dict[str, Template] = {}
        self.unused: dict[str, Use] = {}
        """Columns that look like annotation."""
        self.has_flags = self.is_guessed = False
        for role, name in chosen_columns(settings).items():
            if found := self.column(name):
                self.roles[role] = [found]
            elif settings.requires_column(f"{role}_column"):
                raise self.refusal(f'has no column "{name}", which data.{role}_column names', "Correct the setting.")

    def column(self, name: str) -> str | None:
        """The column that a setting names, which may lie one level inside an object."""
        outer, _, inner = name.partition(".")
        if name in self.table.columns or any(isinstance(cell, dict) and inner in cell for cell in self.values(outer)):
            return name
        return next(iter(self.named(plain(name)) or self.by_plain_name.get(plain(name), ())), None)

    def refusal(self, problem: str, cure: str, kind: type[InputError] = InputError) -> InputError:
        names = []
        for name in self.table.columns:
            value = self.table.sample[0].get(name)
            names += [f"{name}.{inner}" for inner in value] if isinstance(value, dict) else [name]
        return kind(f"{self.table.file} {problem}. Its columns are {quoted(names, 30)}. {cure}")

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
        prose = [name for name in free if is_prose(self.values(name))]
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


class ContentChooser(Chooser):
    def __init__(self, table: Table, settings: DataSettings, *, is_nested: bool, has_class_folders: bool) -> None:
        super().__init__(table, settings)
        self.settings, self.is_nested, self.has_class_folders = settings, is_nested, has_class_folders
        self.is_named_for_labels = bool(re.search("(?i)label|class|tags|truth", Path(table.file).name))
        for role, template in chosen_templates(settings).items():
            self._take_template(role, template)

    def _take_template(self, role: str, template: Template) -> None:
        if not template.columns:
            raise InputError(f"data.{role}_template names no column. Write a column's name in braces, as {{text}}.")
        if role in self.roles and self.settings.requires_column(f"{role}_column"):
            raise InputError(f"data.{role}_template and data.{role}_column are both set. Leave out one of them.")
        found = [self.column(name) for name in template.columns]
        if None not in found:
            self.roles[role] = list(dict.fromkeys(filter(None, found)))
            self.templates[role] = Template(list(filter(None, found)), template.between)
        elif self.settings.requires_column(f"{role}_template"):
            absent = template.columns[found.index(None)]
            cure = "Correct the template; {{ and }} stand for braces."
            raise self.refusal(f'has no column "{absent}", which data.{role}_template names', cure)

    def values(self, name: str) -> list[Any]:
        outer, _, inner = name.partition(".")
        if not inner or plain(name) in self.by_plain_name:
            return super().values(name)
        return [cell[inner] for cell in super().values(outer) if isinstance(cell, dict) and cell.get(inner)]

    def free(self) -> list[str]:
        taken = {name for names in self.roles.values() for name in names}
        return [name for name in self.table.columns if name not in taken]

    def holds_images(self, name: str) -> bool:
        values = self.values(name)
        cells = (value[0] if isinstance(value, list) and len(value) == 1 else value for value in values)
        return sum(map(is_image_cell, cells)) > len(values) / 2

    def find_image(self) -> bool:
        pictured = list(filter(self.holds_images, self.free()))
        masks = [name for name in pictured if is_mask_folder(name)]
        if masks and "mask" not in self.roles and (len(masks) < len(pictured) or "image" in self.roles):
            if len(masks) > 1:
                raise self.refusal(
                    f"has masks in {quoted(masks)}", "Name the one to use with --data.mask_column.", TwoReadings
                )
            self.roles["mask"] = masks
        if super().find_image():
            return True
        is_pairs = self.roles.keys() & {"input", "target"} or any(self.named(a) and self.named(b) for a, b in _PAIRS)
        pattern = "image|img|photo|figure" + "|id$|name|file|path|^column1$" * (not is_pairs)
        named = [name for name in self.free() if re.search(pattern, plain(name))]
        if name := next(filter(self._finds_images, named[:5]), None):
            self.roles["image"] = [name]
        return "image" in self.roles

    def _finds_images(self, name: str) -> bool:
        """Its cells are names without an extension, numbers or Label Studio's addresses, and most lead to a file."""
        values = [str(value) for value in self.values(name)[:20] if isinstance(value, str | int)]
        if not values or is_prose(values) or self.roles.keys() & {"input", "target"}:
            return False
        finder = WideFinder(Path(self.table.file), values, split_of_file(Path(self.table.file).name))
        return 2 * sum(is_image_name(finder.find(value)) for value in values) > len(values)

    def for_images(self, complete: bool) -> Kind:
        is_answered = self.named("answer") or self.named("answers") or self.roles.keys() & {"caption", "label"}
        if not is_answered and (self.named("question") or any(is_prose(self.values(n)) for n in self.named("query"))):
            pairs = tuple((q, a) for q in ("question", "query") for a in ("label", "target", "multiplechoiceanswer"))
            self.take_pair("question", "answer", pairs)
        kind = super().for_images(complete)
        if kind == "captions" and not self.settings.caption_column and "caption" not in self.templates:
            first = re.sub(r"s?\d*$", "", plain(self.roles["caption"][0]))
            self.roles["caption"] += [name for name in self.free() if re.fullmatch(rf"{first}\d+", plain(name))]
        if "mask" in self.roles and (self.settings.mask_column or (kind == "images" and "label" not in self.roles)):
            return "masks" if kind == "images" else kind
        return kind

    def _take_label(self) -> None:
        def holds_labels(key: str) -> bool:
            values = [value for name in self.named(key) for value in self.values(name)]
            items = [item for value in values for item in (value if isinstance(value, list) else [value])]
            return not any(isinstance(item, list | dict | bytes) or is_image_name(item) for item in items)

        self.take("label", tuple(filter(holds_labels, _LABELS)))
        has_text = any(map(self.named, _CAPTIONS))
        if self.roles.keys() == {"image"} and not (has_text or self.has_boxes or self._flags()):
            self.take("label", tuple(filter(holds_labels, _MORE_LABELS)))

    @property
    def has_boxes(self) -> bool:
        return any(map(self.named, _BOXES))

    def _about_the_image(self) -> list[str]:
        """The free columns that could be labels, going by their names."""
        grouping = {plain(name or "") for name in (self.settings.group_column, self.settings.twin_column)}
        return [name for name in self.free() if plain(name) not in grouping and _ABOUT.isdisjoint(words(name))]

    def _flags(self) -> list[str]:
        """A column of 0 and 1 for each class."""
        names = [name for name in self._about_the_image() if all(as_flag(v) is not None for v in self.values(name))]
        names = [name for name in names if self.values(name) or len(self.table.sample) == SAMPLE_ROWS]
        return names if sum(bool(self.values(name)) for name in names) > 1 else []

    def _repeats(self, name: str) -> bool:
        values = self.values(name)
        if 2 * len(values) <= len(self.table.sample) or any(isinstance(value, dict | bytes) for value in values):
            return False
        lists = [
            value if isinstance(value, list) else as_list(value) or re.split("[|;]", str(value)) for value in values
        ]
        items = [str(item) for each in lists for item in each]
        if any(re.fullmatch(r"-?\d*\.\d*[1-9]\d*|[\[{].*|.{80,}", item) for item in items):
            return False
        is_cut_short = len(self.table.sample) == SAMPLE_ROWS or self.is_named_for_labels
        return 2 - is_cut_short <= len(set(items)) <= (0.9 if is_cut_short else 0.5) * len(items)

    def _by_content(self, complete: bool) -> None:
        free, about = self.free(), self._about_the_image()
        pictured = list(filter(self.holds_images, free))
        prose = [name for name in free if is_prose(self.values(name)) and name not in pictured]
        repeating = [name for name in about if name not in pictured and self._repeats(name)]
        is_unnamed = free in (["column 1"], ["column 2"])
        may_label = not self.has_boxes and (self.is_named_for_labels or is_unnamed or not self.has_class_folders)
        if is_unnamed and pictured:
            self.roles["mask"] = free
        elif prose and not (self.is_named_for_labels and prose == repeating):
            if len(prose) > 1 and complete:
                raise self.refusal(
                    "has several columns of sentences", "Name the captions with --data.caption_column.", TwoReadings
                )
            self.roles |= {"caption": prose} if len(prose) == 1 else {}
        elif may_label and (flags := self._flags()):
            self.roles["label"], self.has_flags = flags, True
        elif is_unnamed and not (self.has_class_folders and not repeating):
            self.roles["label"] = free
        elif may_label and len(repeating) == 1 and (self.is_named_for_labels or len(about) == 1):
            self.roles["label"] = repeating
        elif may_label and len(repeating) > 1 and self.is_named_for_labels and complete:
            raise self.refusal(
                f"could have its labels in {quoted(repeating)}", "Name one with --data.label_column.", TwoReadings
            )
        elif complete:
            if not self.has_class_folders:
                cure = "If it holds labels or captions, name it with --data.label_column or --data.caption_column."
                self.unused |= dict.fromkeys(
                    about if len(about) == 1 else repeating, left_out("not a usual name", cure)
                )
            self.unused |= dict.fromkeys(
                pictured, left_out("more images", "If they are masks, give --data.mask_column.")
            )

    def for_pairs(self, complete: bool, tokenised: bool) -> Kind:
        self.roles.pop("mask", None)
        is_chosen = bool(self.roles.keys() & {"input", "question"})
        given = [name for key in ("input", "context") for name in self.named(key)][:1]
        if not is_chosen and given and (task := self.named("instruction")):  # Alpaca and Dolly
            self.roles["input"] = [task[0], *given]
        elif not is_chosen and self.is_nested and self.named("question") and self.named("context"):  # SQuAD
            self._take_template("input", Template.parse("question: {question} context: {context}"))
        if len(self.roles.get("input", ())) > 1 and not is_chosen:
            self.templates.setdefault("input", Template(self.roles["input"]))
        try:
            return super().for_pairs(complete, tokenised)
        except InputError:
            if self.take_pair("input", "target", _PAIRS) or not self._take_two_texts(complete):
                raise
            return "pairs"
        finally:
            if not is_chosen and "input" in self.roles:
                for name in self.named("instruction") + self.named("context"):
                    template = shlex.quote(" ".join(f"{{{each}}}" for each in (name, *self.roles["input"])))
                    cure = f"If it should, give --data.input_template {template}."
                    self.unused[name] = left_out("the model will not see it", cure)

    def _take_two_texts(self, complete: bool) -> bool:
        """Without a usual pair of names, the only two columns of text are the pair."""
        names = []
        for name in self.free():
            first = next(iter(self.values(name)), None)
            names += [f"{name}.{inner}" for inner in first] if isinstance(first, dict) else [name]
        names = [name for name in names if self.is_free(name) and self.values(name)]
        missing = [role for role in ("input", "target") if role not in self.roles]
        texts = names if len(names) == len(missing) else [name for name in names if is_prose(self.values(name))]
        is_text = any(is_prose(self.values(name)) for name in (*texts, *self.roles.get("input", ())))
        is_bare = names == ["column 1", "column 2"] or set(texts).isdisjoint(self.table.columns)
        if len(texts) != len(missing) or not (is_text or is_bare):
            return False
        if len(missing) == 1 and not is_prose(self.values(texts[0])) and len(self.table.columns) > 2:
            return False
        if any(plain(name).endswith(("id", "index")) and not is_prose(self.values(name)) for name in texts):
            return False
        ordered = sorted(texts, key=lambda name: (plain(name) in _TARGETS) - (plain(name) in _INPUTS))
        self.roles |= {role: [name] for role, name in zip(missing, ordered)}
        self.is_guessed = True
        if len(missing) == 2 and not any(plain(name) in (*_INPUTS, *_TARGETS) for name in texts):
            if not any(re.search(r"[_.\d]", name) or name.islower() or is_language(name) for name in texts):
                cure = "If it is one, add a header above it. If not, name a column with --data.input_column."
                self.table.ledger.add(
                    self.table.file, "row", 1, left_out("taken as the header, but may be a pair", cure), texts
                )
            self.table.warnings.append(
                f"{self.table.file}: by their order, {quoted(ordered[:1])} is the input and {quoted(ordered[1:])} "
                f"the target. For the reverse, give --data.input_column {shlex.quote(ordered[1])}."
            )
        return True
