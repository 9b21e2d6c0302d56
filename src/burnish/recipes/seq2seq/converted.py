"""What a text model's ONNX and CTranslate2 releases share."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from burnish.hardware import choose_machine
from burnish.models.pretrained import quiet_transformers
from burnish.models.t5 import loading
from burnish.models.tokenizer_files import make_portable
from burnish.recipes.seq2seq import export, inference
from burnish.release.package import Package


def open_source(folder: Path, base_models: list[str]) -> tuple[inference.TextGenerator, Package]:
    """The model, with only the generation settings that every runtime has, and its package for transformers."""
    generator = inference.load(folder, choose_machine("cpu", "fp32"))
    model, old = generator.model, generator.model.generation_config
    limit = old.max_new_tokens or old.max_length - 1
    loading.generate_whole_answers(model, limit, old.num_beams or 1, old.forced_bos_token_id)
    stated, kept = old.to_diff_dict(), {"max_length", "bos_token_id", *model.generation_config.to_diff_dict()}
    left_out = sorted(name for name in stated.keys() - kept if stated[name] and not name.startswith("_"))
    made = export.package(model, generator.codec, None, [], False)
    notes = [f"These generation settings are left out: {', '.join(left_out)}."] * bool(left_out)
    card: Any = made.card
    limits = [limit for limit in card.limits if "fp16" not in limit and "prefix" not in limit]
    card = replace(card, base_models=base_models, limits=limits + notes)
    return generator, replace(made, card=card, assumptions=notes)


def save_beside(generator: inference.TextGenerator, folder: Path) -> dict[str, Any]:
    """Save the tokenizer and the generation settings, and give what config.json must hold."""
    with quiet_transformers():
        generator.codec.tokenizer.save_pretrained(folder)
        generator.model.generation_config.save_pretrained(folder)
    make_portable(folder)
    longest = generator.codec.tokenizer.model_max_length
    return {
        "is_encoder_decoder": True,
        "prefix": generator.codec.prefix,
        "languages": getattr(generator.model.config, "languages", None),
        "normalised_sql": generator.codec.normalises_sql,
        "max_input_tokens": longest if longest < 1 << 30 else None,
        "max_position_embeddings": loading.most_positions(generator.model),
    }
