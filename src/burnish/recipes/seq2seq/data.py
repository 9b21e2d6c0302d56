"""Pairs of texts as token ids: tokenised once, stored flat, and batched without padding."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch

from burnish.data.order import EpochOrder, OrderedBatches
from burnish.errors import InputError
from burnish.readers import Record
from burnish.readers.stream import Stream
from burnish.recipes.seq2seq import sql

_TOKENISED_TOGETHER = 4096


class Sequences:
    """Many lists of ids in one array, at four bytes a token."""

    def __init__(self, rows: Iterable[Sequence[int]]) -> None:
        arrays = [np.array(row, dtype=np.int32) for row in rows]
        self.lengths = np.array([len(array) for array in arrays])
        self._ends, self._ids = np.cumsum(self.lengths), np.concatenate(arrays)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, row: int) -> list[int]:
        return self._ids[self._ends[row] - self.lengths[row] : self._ends[row]].tolist()


class TextCodec:
    """The one way from texts to a model's ids and back, for training, evaluation and `generate`."""

    def __init__(self, tokenizer: Any, prefix: str, end_id: int, normalises_sql: bool = False) -> None:
        self.tokenizer, self.prefix, self.end_id, self.normalises_sql = tokenizer, prefix, end_id, normalises_sql
        is_special = tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
        self._closing_tokens = is_special[::-1].index(0)

    def inputs(self, texts: Sequence[str]) -> Iterator[list[int]]:
        for some in _chunks(texts):
            for ids in self.tokenizer([self.prefix + text for text in some], verbose=False)["input_ids"]:
                yield ids or [self.end_id]

    def targets(self, texts: Sequence[str]) -> Iterator[list[int]]:
        for some in _chunks(texts):
            yield from map(self._ended, self.tokenizer(text_target=list(some), verbose=False)["input_ids"])

    def cut_input(self, ids: list[int]) -> list[int]:
        """As `truncation=True` does: the closing special tokens stay."""
        excess, end = len(ids) - self.tokenizer.model_max_length, len(ids) - self._closing_tokens
        return ids[: end - excess] + ids[end:] if excess > 0 else ids

    def text(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=True)

    def record_inputs(self, records: Sequence[Record]) -> Iterator[list[int]]:
        """Raw text is preferred to stored ids, which may come from another tokenizer."""
        from_text = self.inputs([record.input for record in records if record.input is not None])
        for record in records:
            yield self._stored(record, "input_ids") if record.input is None else next(from_text)

    def target(self, record: Record) -> str:
        """As the model is to write it."""
        return sql.normalised(str(record.target), record.input or "") if self.normalises_sql else str(record.target)

    def record_targets(self, records: Sequence[Record]) -> Iterator[list[int]]:
        from_text = self.targets([self.target(record) for record in records if record.target is not None])
        for record in records:
            yield self._ended(self._stored(record, "labels")) if record.target is None else next(from_text)

    def _ended(self, ids: list[int]) -> list[int]:
        if ids[-2:-1] == [self.end_id] and ids[-1] in self.tokenizer.all_special_ids:
            return ids[:-1]  # mBART's code for the language, which starts its decoder instead
        return ids if self.end_id in ids[-1:] else [*ids, self.end_id]

    def _stored(self, record: Record, column: str) -> list[int]:
        """Without padding, be it -100 or the pad id: as a label, that would teach the model to write padding."""
        ids = [token for token in record.extra.get(column) or () if token not in (-100, self.tokenizer.pad_token_id)]
        if not ids:
            raise InputError(f'{record.where}: "{column}" holds nothing but padding. Fill it in or delete the row.')
        if min(ids) < 0 or max(ids) >= len(self.tokenizer):
            raise InputError(
                f'{record.where}: "{column}" has the id {min(ids) if min(ids) < 0 else max(ids)}, and the model has '
                f"{len(self.tokenizer)} tokens. Name the model whose tokenizer made these ids, or give the raw texts."
            )
        return ids


def pack(inputs: Sequence[Sequence[int]], targets: Sequence[Sequence[int]], start_id: int) -> dict[str, Any]:
    """A batch: flat ids, one sequence after another, and their lengths."""
    return {
        "input_ids": torch.tensor(list(chain.from_iterable(inputs))),
        "input_lengths": [len(ids) for ids in inputs],
        "decoder_ids": torch.tensor([token for ids in targets for token in (start_id, *ids[:-1])]),
        "labels": torch.tensor(list(chain.from_iterable(targets))),
        "target_lengths": [len(ids) for ids in targets],
    }


@dataclass
class TextPairBatches(OrderedBatches):
    inputs: Sequences
    targets: Sequences
    start_id: int
    order: EpochOrder

    def load(self, step: int, start: int, stop: int) -> dict[str, Any]:
        rows = self.order.indices(step)[start:stop]
        return pack([self.inputs[row] for row in rows], [self.targets[row] for row in rows], self.start_id)


@dataclass
class StreamedPairBatches(TextPairBatches):
    """It tokenises a stream's rows as it loads them. `inputs` and `targets` are those of a sample, to plan with."""

    stream: Stream
    codec: TextCodec
    max_target_tokens: int | None

    def load(self, step: int, start: int, stop: int) -> dict[str, Any]:
        rows, epoch = [self.stream[row] for row in self.order.indices(step)[start:stop]], self.order.epoch(step)
        records = [row[epoch % len(row)] for row in rows]  # a row with several targets takes them in turn
        inputs = [self.codec.cut_input(ids) for ids in self.codec.record_inputs(records)]
        return pack(
            inputs, [ids[: self.max_target_tokens] for ids in self.codec.record_targets(records)], self.start_id
        )


def _chunks(texts: Sequence[str]) -> Iterator[Sequence[str]]:
    return (texts[first : first + _TOKENISED_TOGETHER] for first in range(0, len(texts), _TOKENISED_TOGETHER))
