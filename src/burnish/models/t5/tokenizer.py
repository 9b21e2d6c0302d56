"""An encoder-decoder's tokenizer, and the language codes with which some mark each text."""

import difflib
import re
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from burnish.errors import InputError, import_extra
from burnish.models.pretrained import quiet_transformers

Languages = tuple[str | None, str | None]
"""Of the inputs and of the targets."""

_NLLB_CODE = re.compile(r"[a-z]{3}_[A-Z][a-z]{3}")


def load_tokenizer(folder: Path, name: str | Path, **options: Any) -> Any:
    cure = "Save the tokenizer that the model was trained with into its folder: tokenizer.save_pretrained(FOLDER)"
    if (folder / "sentencepiece.bpe.model").is_file() and not (folder / "tokenizer.json").is_file():
        import_extra("sentencepiece", "sentencepiece", f"The tokenizer of {name}")
    try:
        with quiet_transformers():
            # Clean-up would turn "x != 1" into "x!= 1".
            tokenizer = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, clean_up_tokenization_spaces=False, truncation_side="right", **options
            )
    except Exception as error:  # absent or damaged files surface as any of a dozen types
        reason = " ".join(str(error).split())[:200]
        raise InputError(f"Cannot load the tokenizer of {name}: {reason}\n{cure}") from error
    # Without its files, transformers builds a tokenizer of special tokens alone, and says nothing.
    if len(tokenizer) - len(set(tokenizer.all_special_ids) | set(tokenizer.added_tokens_decoder)) <= 1:
        raise InputError(f"{name} has no tokenizer files. {cure}")
    return tokenizer


def with_languages(tokenizer: Any, folder: Path, name: str | Path, languages: Languages) -> Any:
    """Left to themselves, these tokenizers assume English, and NLLB's makes a wrong code the unknown token."""
    if not marks_languages(tokenizer):
        if any(languages):
            raise InputError(f"{name} has no language codes. Leave the languages out; text.prefix can name a task.")
        return tokenizer
    codes = sorted(getattr(tokenizer, "lang_code_to_id", None) or filter(_NLLB_CODE.fullmatch, tokenizer.get_vocab()))
    for side, code in zip(("source", "target"), languages):
        if code not in codes:
            start = (code or "").lower().partition("_")[0]
            near = [each for each in codes if start and each.startswith(start[:2])]
            near = sorted(near, key=lambda each: not each.startswith(start)) or difflib.get_close_matches(start, codes)
            problem = f'has no language "{code}"' if code else "marks each text with its language"
            offered = ", ".join(near[:6] or codes[:: max(1, len(codes) // 6)])
            raise InputError(f"{name} {problem}. Train with text.{side}_language, a code such as: {offered}.")
    marks = list(getattr(tokenizer, "lang_token_to_id", ()))  # M2M100's show in the text, unless they are special
    options = {} if set(marks) <= set(tokenizer.all_special_tokens) else {"extra_special_tokens": marks}
    return load_tokenizer(folder, name, src_lang=languages[0], tgt_lang=languages[1], **options)


def marks_languages(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "set_tgt_lang_special_tokens")
