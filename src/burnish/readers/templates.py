"""A text built from several columns. A template only puts cells in place of their names: it evaluates nothing."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

_FIELD = re.compile(r"(\{\{|\}\}|\{[^{}]*\})")


@dataclass(frozen=True)
class Template:
    columns: Sequence[str]
    between: Sequence[str] | None = None
    """The text before, between and after the cells. With none, the cells that hold something become paragraphs."""

    @classmethod
    def parse(cls, text: str) -> "Template":
        columns, between = [], [""]
        for at, piece in enumerate(_FIELD.split(text)):
            if at % 2 == 0:
                between[-1] += piece
            elif piece in ("{{", "}}"):
                between[-1] += piece[0]
            else:
                columns.append(piece[1:-1].strip())
                between.append("")
        return cls(columns, between)

    def fill(self, cells: Sequence[str]) -> str:
        """Empty if all the cells are, since the row then has nothing of its own."""
        filled = [cell for cell in cells if cell.strip()]
        if self.between is None or not filled:
            return "\n\n".join(filled)
        return "".join(before + cell for before, cell in zip(self.between, (*cells, "")))
