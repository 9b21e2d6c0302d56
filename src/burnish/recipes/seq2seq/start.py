"""The starting model, fitted to the data's text: new characters, limits on length, and what is lost all the same."""

import json
import math
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer, T5Tokenizer

from burnish.data.order import derive_seed
from burnish.errors import InputError
from burnish.models.t5 import loading
from burnish.readers import CheckedData, Record
from burnish.recipes.seq2seq import sql
from burnish.recipes.seq2seq.data import Sequences, TextCodec
from burnish.recipes.seq2seq.settings import RandomModelSettings, TextSettings

_USUAL_LIMIT, _RANDOM_MODELS_INPUT_LIMIT = 512, 256
_CHARACTERS_SHOWN = 40


@dataclass
class Tokenised:
    inputs: Sequences
    targets: Sequences
    losses: list[str]
    """What did not survive tokenising, in words."""


def starting_model(
    name: str | None, shape: RandomModelSettings, text: TextSettings, data: CheckedData, seed: int
) -> tuple[Any, Any, list[str]]:
    """The model with its prefix, its tokenizer with the limit on inputs, and the characters added to both."""
    records, input_limit = [*data.train, *data.val], text.max_input_tokens
    if name:
        model, tokenizer = loading.load_text_model(name, (text.source_language, text.target_language))
        loading.require_generation(model, name)
    elif text.source_language or text.target_language:
        raise InputError("A model with random weights has no language codes. Leave the languages out.")
    else:
        stored_ids = (record.extra.get(key) or () for record in records for key in ("input_ids", "labels"))
        size = 1 + max(chain.from_iterable(stored_ids), default=0) if records[0].input is None else 0
        tokenizer = small_tokenizer(_texts(data.train, text), shape.words, size)
        model = loading.random_t5(tokenizer, shape.width, shape.layers, shape.heads)
        input_limit = input_limit or _RANDOM_MODELS_INPUT_LIMIT

    own = TextSettings(prefix=getattr(model.config, "prefix", None) or "")  # which gives a prefix its space
    prefix = model.config.prefix = str(own.prefix if text.prefix is None else text.prefix)

    if text.normalise_sql or hasattr(model.config, "normalised_sql"):
        model.config.normalised_sql = bool(text.normalise_sql)

    may_add = text.add_characters and loading.can_add_tokens(model)
    missing = missing_characters(tokenizer, chain([prefix], _texts(records, text))) if may_add else []
    extended = with_characters(tokenizer, missing)
    extended.model_max_length = token_limit(model, "max_input_tokens", input_limit)
    if extended is tokenizer:
        return model, tokenizer, []
    nearest = {extended.convert_tokens_to_ids(new): nearest_token(tokenizer, new) for new in missing}
    loading.add_token_rows(model, nearest, derive_seed(seed, "new tokens"))
    return model, extended, missing


def tokenised(records: Sequence[Record], codec: TextCodec, max_target_tokens: int | None, split: str) -> Tokenised:
    inputs, targets = Sequences(codec.record_inputs(records)), Sequences(codec.record_targets(records))
    losses = [
        *_too_long(records, inputs.lengths, codec.tokenizer.model_max_length, split, "input"),
        *_too_long(records, targets.lengths, max_target_tokens, split, "target"),
        *_changed_targets(records, targets, codec, split),
        *_unknown_tokens(records, inputs, targets, codec.tokenizer.unk_token_id, split),
    ]
    rows = range(len(records))
    # A cut target gets no end token, since that would teach the model to stop in mid-sentence.
    cut_targets = Sequences(targets[row][:max_target_tokens] for row in rows)
    return Tokenised(Sequences(codec.cut_input(inputs[row]) for row in rows), cut_targets, losses)


def answer_limit(model: Any, chosen: int | None, target_lengths: np.ndarray) -> int:
    """Past the longest training target, by a margin that shrinks as more targets make a longer one less likely."""
    if chosen:
        return token_limit(model, "max_new_tokens", chosen)
    limit = max(16, math.ceil(target_lengths.max() * (1 + 4 / math.sqrt(len(target_lengths)))))
    return min(limit, loading.most_positions(model) or limit)


def listed(characters: Sequence[str]) -> str:
    shown = " ".join(char if char.isprintable() else f"U+{ord(char):04X}" for char in characters[:_CHARACTERS_SHOWN])
    return shown + (f" and {len(characters) - _CHARACTERS_SHOWN:,} more" if len(characters) > _CHARACTERS_SHOWN else "")


def _texts(records: Sequence[Record], settings: TextSettings) -> Iterator[str]:
    for record in records:
        target = record.target
        if target and settings.normalise_sql:
            target = sql.normalised(target, record.input or "")
        yield from filter(None, (record.input, target))


def token_limit(model: Any, name: str, chosen: int | None) -> int:
    positions = loading.most_positions(model)
    if chosen and positions and chosen > positions:
        raise InputError(f"text.{name} is {chosen}, and the model has only {positions} positions. Lower it.")
    return chosen or min(_USUAL_LIMIT, positions or _USUAL_LIMIT)


def _too_long(
    records: Sequence[Record], lengths: np.ndarray, limit: int | None, split: str, side: str
) -> Iterator[str]:
    if limit and (count := int((lengths > limit).sum())):
        yield (
            f"{count:,} of {len(records):,} {split} {side}s are cut to {limit} tokens. The longest has "
            f"{lengths.max():,} ({records[int(lengths.argmax())].where}). To keep more, raise text.max_{side}_tokens."
        )


def _changed_targets(records: Sequence[Record], targets: Sequences, codec: TextCodec, split: str) -> Iterator[str]:
    """A line for each way in which targets come back changed from the tokenizer."""
    respaced: list[tuple[str, str, str]] = []
    altered: list[tuple[str, str, str]] = []
    for row, record in enumerate(records):
        if record.target and (back := codec.text(targets[row]).strip()) != (target := codec.target(record).strip()):
            (respaced if back.split() == target.split() else altered).append((record.where, target, back))
    for changed, effect in (
        (altered, "have text that the tokenizer cannot write, so the model cannot either. Rewrite them"),
        (respaced, "lose line breaks, tabs or repeated spaces in the tokenizer. If those matter, write them as marks"),
    ):
        if changed:
            where, target, back = changed[0]
            same = next((place for place, pair in enumerate(zip(target, back)) if pair[0] != pair[1]), len(back))
            shown = slice(max(0, same - 15), same + 25)
            yield (
                f"{len(changed):,} of {len(records):,} {split} targets {effect}, or choose a model that reads bytes, "
                f"such as google/byt5-small. {where}: {target[shown]!r} becomes {back[shown]!r}"
            )


def _unknown_tokens(
    records: Sequence[Record], inputs: Sequences, targets: Sequences, unknown: int | None, split: str
) -> Iterator[str]:
    """In inputs, and in targets that came as ids: raw targets have had their round trip."""
    places = [
        record.where
        for row, record in enumerate(records)
        if unknown in inputs[row] or (record.target is None and unknown in targets[row])
    ]
    if places:
        cure = "Give the raw texts if you have them." if records[0].input is None else "Replace such characters."
        yield (
            f"{len(places):,} of {len(records):,} {split} rows have the unknown token in place of a character, which "
            f"the model therefore never sees (first: {places[0]}). {cure}"
        )


def missing_characters(tokenizer: Any, texts: Iterable[str]) -> list[str]:
    """Those that would become the unknown token, as they are after the tokenizer's own normalisation."""
    if tokenizer.unk_token_id is None:
        return []
    normalizer = getattr(getattr(tokenizer, "backend_tokenizer", None), "normalizer", None)
    seen: set[str] = set()
    for text in texts:
        seen.update(text if normalizer is None or text.isascii() else normalizer.normalize_str(text))
    characters = sorted(character for character in seen if not character.isspace())
    return [character for character in characters if tokenizer.unk_token_id in _ids(tokenizer, character)]


def with_characters(tokenizer: Any, characters: Sequence[str]) -> Any:
    """A tokenizer that has the characters after its last id; or the same one, if its kind cannot be extended.

    They become pieces of the vocabulary itself. `add_tokens` would move the spaces around them: "a < 3" to "a< 3".
    """
    if not characters or not hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer
    before = tokenizer.get_vocab()
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        file = Path(folder) / "tokenizer.json"
        stored = json.loads(file.read_text(encoding="utf-8"))
        model = stored["model"]
        # Added tokens may lie past the vocabulary's end. They move into it first, so that their ids hold.
        pieces = [*sorted(before, key=before.__getitem__)[len(model["vocab"]) :], *characters]
        if isinstance(model["vocab"], list):
            rarest = min(score for _, score in model["vocab"])
            model["vocab"] += [[piece, rarest] for piece in pieces]
        elif "merges" in model:
            model["vocab"].update({piece: index for index, piece in enumerate(pieces, len(model["vocab"]))})
        else:
            return tokenizer
        file.write_text(json.dumps(stored), encoding="utf-8")
        extended = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    # Some classes rebuild their vocabulary on loading, and would renumber tokens that the model knows.
    after = extended.get_vocab()
    intact = before.items() <= after.items() and len(after) == len(before) + len(characters)
    return extended if intact else tokenizer


def nearest_token(tokenizer: Any, character: str) -> int:
    """The token that a new character's embedding starts from: its letter without the accent, or the unknown token."""
    known = tokenizer.convert_tokens_to_ids(unicodedata.normalize("NFKD", character)[0])
    return tokenizer.unk_token_id if known is None else known


def small_tokenizer(texts: Iterable[str], words: int, least_size: int = 0) -> Any:
    """For a model with random weights: the texts' characters and commonest words, then numbers up to `least_size`."""
    counts = Counter(word for text in texts for word in text.split())
    commonest = sorted(counts, key=lambda word: (-counts[word], word))[:words]
    pieces = {"<pad>": 0.0, "</s>": 0.0, "<unk>": 0.0, "▁": -20.0}
    for character in sorted({character for word in counts for character in word}):
        pieces.setdefault(character, -20.0)
    for word in commonest:
        pieces.setdefault(f"▁{word}", math.log(counts[word] / counts.total()))
    while len(pieces) < least_size:
        pieces[f"▁#{len(pieces)}#"] = -20.0
    return T5Tokenizer(vocab=list(pieces.items()), extra_ids=0, clean_up_tokenization_spaces=False)


def _ids(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False)["input_ids"]
