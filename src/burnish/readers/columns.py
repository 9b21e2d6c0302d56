"""Which column holds the image, the caption, the input and so on."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from burnish.config.shared import DataSettings
from burnish.errors import InputError
from burnish.readers.cells import BadCell, as_list, is_prose
from burnish.readers.choosers import Chooser
from burnish.readers.column_names import BEARS_ON_ANSWER, EXTRAS
from burnish.readers.content_chooser import ContentChooser
from burnish.readers.ledger import Use, left_out, used
from burnish.readers.names import plain, quoted
from burnish.readers.nested import Nesting, find_nesting
from burnish.readers.record import ROLES, Kind
from burnish.readers.split_column import SplitColumn, find_split_column
from burnish.readers.table import Table
from burnish.readers.templates import Template


@dataclass
class Columns:
    kind: Kind
    roles: dict[str, list[str]]
    """The columns of each role. Captions, templates and labels as 0 and 1 have several."""
    renamed: dict[str, str]
    split: SplitColumn | None
    tokenised: bool
    reading: int
    names: list[str]
    """All that the first rows have."""
    templates: dict[str, Template] = field(default_factory=dict)
    has_flags: bool = False
    """There is a column of 0 and 1 for each label."""
    has_marks: bool = False
    """One column has a 0 or a 1 for each label."""
    has_boxes: bool = False
    is_guessed: bool = False
    """The pair of texts was told by content, not by name."""
    listed: frozenset[str] = frozenset()
    """The columns whose texts are lists, such as "['a', 'b']"."""
    between_captions: str | None = None
    """What stands between the captions of one cell."""
    nesting: Nesting | None = None
    others: dict[str, Use] = field(default_factory=dict)
    """What is known of the columns without a role."""

    @property
    def has_splits(self) -> bool:
        return self.split is not None and self.split.name in self.names

    def describe(self) -> str:
        roles = ", ".join(f"{role} from {quoted(names)}" for role, names in self.roles.items()) or "token ids"
        roles += f"; several captions a cell, with {self.between_captions!r} between them" * bool(self.between_captions)
        return f"{self.nesting.name}; {roles}" if self.nesting else roles

    def uses(self, later: Iterable[str]) -> dict[str, Use]:
        """Of every column. Those that only `later` rows have came too late for a role."""
        uses = dict.fromkeys(self.names, left_out("kept with each record, but no model sees it"))
        for name in later:
            if name not in uses and name not in self.renamed.values():
                is_missed = plain(name) in ROLES and plain(name) not in map(plain, self.names)
                is_missed = is_missed or (self.kind == "pairs" and plain(name) in BEARS_ON_ANSWER)
                cure = "Move a row that has it to the top." if is_missed else ""
                uses[name] = left_out("not in the first rows", cure)
        uses |= self.others | ({self.split.name: used("splits")} if self.has_splits and self.split else {})
        for role, names in self.roles.items():
            use = used("a label each, where it holds 1" if role == "label" and self.has_flags else f"{role}s")
            uses |= {name if name in uses else name.partition(".")[0]: use for name in names}
        return uses


def find_columns(table: Table, settings: DataSettings, *, complete: bool, has_class_folders: bool = False) -> Columns:
    """With `complete` false, as for inference, an image or an input is enough."""
    nesting = None
    if settings.reading == 1:
        chooser = Chooser(table, settings)
    else:
        if nesting := find_nesting(table, keep=[getattr(settings, f"{role}_column") for role in ROLES]):
            table = _flattened(table, nesting)
        chooser = ContentChooser(table, settings, is_nested=bool(nesting), has_class_folders=has_class_folders)
    renamed = {name: EXTRAS[plain(name)] for name in table.columns if EXTRAS.get(plain(name), name) != name}
    split = find_split_column(chooser, settings.reading)
    if split and isinstance(chooser, ContentChooser):
        chooser.split = split.name
    tokenised = {"input_ids", "labels"} <= {renamed.get(name, name) for name in table.columns}
    kind = chooser.for_images(complete) if chooser.find_image() else chooser.for_pairs(complete, tokenised)
    roles = {role: chooser.roles[role] for role in ROLES if role in chooser.roles}
    columns = Columns(kind, roles, renamed, split, tokenised and kind == "pairs", settings.reading, table.columns)
    columns.templates, columns.has_flags, columns.nesting = chooser.templates, chooser.has_flags, nesting
    columns.others = chooser.unused | _looked_up(columns, settings)
    if isinstance(chooser, ContentChooser):
        columns.has_boxes, columns.is_guessed, columns.listed = chooser.has_boxes, chooser.is_guessed, _listed(chooser)
        columns.has_marks = len(roles.get("label", ())) == 1 and chooser.holds_marks(roles["label"][0])
        if "caption" in roles and "caption" not in columns.templates and not columns.listed & {*roles["caption"]}:
            columns.between_captions = _between_captions(chooser, roles["caption"][0])
    return columns


def _flattened(table: Table, nesting: Nesting) -> Table:
    """The first rows, taken apart."""
    rows, problems = [], []
    for row in table.sample:
        try:
            rows += nesting.flatten(row)
        except BadCell as problem:
            problems.append(problem)
    if not rows:
        raise InputError(f"{table.file} holds {nesting.name}, and in its first rows {problems[0]}")
    return Table(table.file, table.format, ((0, row) for row in rows), table.warnings, table.ledger)


def _looked_up(columns: Columns, settings: DataSettings) -> dict[str, Use]:
    purposes = {plain(settings.group_column or ""): "groups", plain(settings.twin_column or ""): "twins"}
    purposes |= {"dbid": "databases"} if columns.kind == "pairs" else {}
    purposes |= dict.fromkeys(("inputids", "labels"), "token ids") if not columns.roles else {}
    return {name: used(purposes[plain(name)]) for name in columns.names if plain(name) and plain(name) in purposes}


def _between_captions(chooser: Chooser, name: str) -> str | None:
    """Only a plural name says that a cell holds several. Under another, the text stays as it is typed."""
    cells = chooser.values(name)
    for separator in "|\n;":
        parts = [[part for part in cell.split(separator) if part.strip()] for cell in cells if isinstance(cell, str)]
        if 2 * sum(len(each) > 1 and is_prose(each) for each in parts) > len(cells):
            if plain(name) in ("captions", "sentences", "descriptions", "texts"):
                return separator
            if separator == "|":
                chooser.table.warnings.append(
                    f'{chooser.table.file}: each cell of "{name}" is read as one caption. If "|" stands between '
                    'several, call the column "captions".'
                )
    return None


def _listed(chooser: Chooser) -> frozenset[str]:
    """A lone answer or target may well be written as a list, so those count only under a plural name."""
    names = [name for role in ("caption", "label") for name in chooser.roles.get(role, ())]
    names += [name for role in ("answer", "target") for name in chooser.roles.get(role, ()) if name.endswith("s")]
    values = {name: chooser.values(name) for name in ([] if chooser.has_flags else names)}
    return frozenset(n for n, cells in values.items() if 2 * sum(as_list(c) is not None for c in cells) > len(cells))
