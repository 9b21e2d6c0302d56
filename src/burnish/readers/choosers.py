"""Giving a table's columns their roles by their names, which is all that the first reading goes by."""

import re
from typing import Any

from burnish.config.shared import DataSettings
from burnish.errors import InputError
from burnish.readers.cells import is_image_cell, is_prose
from burnish.readers.column_names import (
    CAPTIONS,
    IMAGES,
    LABELS,
    MAYBE_IMAGES,
    PAIRS,
    QUESTIONS,
    USUAL,
)
from burnish.readers.ledger import Use
from burnish.readers.names import plain, quoted
from burnish.readers.record import ROLES, Kind, NoRoles
from burnish.readers.table import Table
from burnish.readers.templates import Template

_TEMPLATED = ("input", "target", "caption")


def chosen_columns(settings: DataSettings) -> dict[str, str]:
    return {role: name for role in ROLES if (name := getattr(settings, f"{role}_column"))}


def chosen_templates(settings: DataSettings) -> dict[str, Template]:
    return {role: Template.parse(text) for role in _TEMPLATED if (text := getattr(settings, f"{role}_template"))}


def known_names(settings: DataSettings) -> set[str]:
    in_templates = [name for template in chosen_templates(settings).values() for name in template.columns]
    return (USUAL - {"id", "name"}) | set(map(plain, (*chosen_columns(settings).values(), *in_templates)))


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
            elif role == "label" and settings.reading > 1 and (flags := self._listed_columns(name)):
                self.roles[role], self.has_flags = flags, True
            elif settings.requires_column(f"{role}_column"):
                raise self.refusal(f'has no column "{name}", which data.{role}_column names', "Correct the setting.")

    def column(self, name: str) -> str | None:
        """The column that a setting names, which may lie one level inside an object."""
        outer, _, inner = name.partition(".")
        if name in self.table.columns or any(isinstance(cell, dict) and inner in cell for cell in self.values(outer)):
            return name
        return next(iter(self.named(plain(name)) or self.by_plain_name.get(plain(name), [])), None)

    def _listed_columns(self, names: str) -> list[str]:
        found = [self.column(name.strip()) for name in names.split(",")]
        return [] if None in found else list(filter(None, found))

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
        usual = [name for key in (*IMAGES, *MAYBE_IMAGES) for name in self.named(key)]
        # Texts may well end in a file's name, so a usual name for a text outweighs the content.
        others = [name for name in self.table.columns if plain(name) not in USUAL and self.is_free(name)]
        for name in usual + others:
            values = self.values(name)
            if sum(map(is_image_cell, values)) > len(values) / 2 and "://" not in str(values[0])[:10]:
                if name in others and any(self.named(one) and self.named(other) for one, other in PAIRS[:7]):
                    continue
                self.roles["image"] = [name]
                return True
        if any(self.values(name) for key in IMAGES for name in self.named(key)) and self.take("image", IMAGES):
            return True
        # Names without an extension, where the other columns cannot be a pair of texts.
        is_pairs = any(self.named(one) and self.named(other) for one, other in PAIRS)
        has_text = any(map(self.named, ("caption", "captions", *LABELS[:5])))
        return has_text and not is_pairs and self.take("image", MAYBE_IMAGES)

    def for_images(self, complete: bool) -> Kind:
        if "caption" not in self.roles:
            if self.take_pair("question", "answer", (*QUESTIONS, ("input", "target"), ("input", "output"))):
                self._take_label()
                return "questions"
            if self.take("question", ("question",)) and complete:
                raise self.refusal("has questions but no answers", "Name their column with --data.answer_column.")
        self._take_label()
        numbered = [name for name in self.table.columns if re.fullmatch(r"(caption|sentence)\d+", plain(name))]
        if not self.take("caption", tuple(filter(self._may_be_captions, CAPTIONS))) and numbered:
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

        self.take("label", tuple(filter(is_single, LABELS)))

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
        if self.take_pair("input", "target", PAIRS):
            if tokenised:
                texts = quoted(self.roles["input"] + self.roles["target"])
                self.table.warnings.append(
                    f'{self.table.file}: the stored "input_ids" and "labels" are not used, as the texts in {texts} '
                    "are tokenised afresh. To train on the ids, remove the columns of text."
                )
            return "pairs"
        if tokenised and not self.roles:
            return "pairs"
        has_input = self.take("input", tuple(one for one, _ in PAIRS))
        has_target = self.take("target", tuple(other for _, other in PAIRS))
        if has_input and (has_target or not complete):
            return "pairs"
        if not complete and len(self.table.columns) == 1:
            self.roles = {"input": self.table.columns}
            return "pairs"
        raise self.refusal(
            "has neither a column of images nor a usual pair of texts, such as input and target",
            "Name them with --data.input_column and --data.target_column, or with --data.image_column. "
            "--data.input_template builds an input from several. If those are not names, add a header row.",
            NoRoles,
        )
