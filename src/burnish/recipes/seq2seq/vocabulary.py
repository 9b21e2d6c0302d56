"""Teaching a tokenizer the characters that it cannot write, and finding the texts that it still changes."""

import json
import math
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, T5Tokenizer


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
