"""An encoder-decoder's tokenizer."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from burnish.errors import InputError
from burnish.models.pretrained import quiet_transformers


def load_tokenizer(folder: Path, name: str | Path) -> Any:
    cure = "Save the tokenizer that the model was trained with into its folder: tokenizer.save_pretrained(FOLDER)"
    try:
        with quiet_transformers():
            # Clean-up would turn "x != 1" into "x!= 1".
            tokenizer = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, clean_up_tokenization_spaces=False, truncation_side="right"
            )
    except Exception as error:  # absent or damaged files surface as any of a dozen types
        reason = " ".join(str(error).split())[:200]
        raise InputError(f"Cannot load the tokenizer of {name}: {reason}\n{cure}") from error
    if hasattr(tokenizer, "set_tgt_lang_special_tokens"):
        raise InputError(
            f"{name} marks each text with its language, as mBART, NLLB and M2M100 do, and burnish has no setting for "
            "languages. Name a model without such marks, such as google/mt5-small."
        )
    # Without its files, transformers builds a tokenizer of special tokens alone, and says nothing.
    if len(tokenizer) - len(set(tokenizer.all_special_ids) | set(tokenizer.added_tokens_decoder)) <= 1:
        raise InputError(f"{name} has no tokenizer files. {cure}")
    return tokenizer
