"""A saved tokenizer that transformers 4 reads as version 5 does, and that needs no help from its caller."""

import json
from pathlib import Path

from burnish.files import read_json, write_json

_GENERIC = "PreTrainedTokenizerFast"


def make_portable(folder: Path, *, lower_case: bool = False, longest: int | None = None) -> None:
    config = read_json(folder / "tokenizer_config.json")
    if isinstance(config.get("extra_special_tokens"), list):  # version 4 takes only a mapping under this name
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = _GENERIC
    if longest:
        config |= {"model_max_length": longest, "padding_side": "right"}
    if lower_case and (folder / "tokenizer.json").is_file():
        stored = read_json(folder / "tokenizer.json")
        steps = (stored["normalizer"] or {}).get("normalizers", [stored["normalizer"]])
        if {"type": "Lowercase"} not in steps:
            stored["normalizer"] = {"type": "Sequence", "normalizers": [{"type": "Lowercase"}, *filter(None, steps)]}
            (folder / "tokenizer.json").write_text(json.dumps(stored, ensure_ascii=False), encoding="utf-8")
        config["tokenizer_class"] = _GENERIC  # a model's own class would build its usual normaliser again
    if config.get("tokenizer_class") == _GENERIC:  # version 4 would set it to false
        splitter = read_json(folder / "tokenizer.json")["pre_tokenizer"] or {}
        config["add_prefix_space"] = splitter.get("add_prefix_space", config.get("add_prefix_space", False))
    write_json(folder / "tokenizer_config.json", config)
