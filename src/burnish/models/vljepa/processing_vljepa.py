"""Images and texts to VL-JEPA's inputs. This file ships in each release, and needs only transformers and Pillow."""

import os
import re
from typing import Any

import transformers
from PIL import Image
from transformers import BatchFeature, ProcessorMixin

from burnish.readers.picture import to_rgb


class VLJepaProcessor(ProcessorMixin):
    """Text is always lower-cased, cut and padded as the model needs, whatever `padding` or `max_length` is passed."""

    if transformers.__version__.startswith("4."):  # later versions go by the arguments' names
        attributes = ["image_processor", "tokenizer"]
        image_processor_class, tokenizer_class = "AutoImageProcessor", "AutoTokenizer"

    def __init__(
        self,
        image_processor: Any = None,
        tokenizer: Any = None,
        lower_case: bool = False,
        max_text_tokens: int = 128,
        fixed_length: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(image_processor, tokenizer, **kwargs)
        self.lower_case = lower_case
        self.max_text_tokens = max_text_tokens
        # SigLIP reads its last position, and was trained on a fixed length.
        self.fixed_length = fixed_length

    def __call__(
        self, images: Any = None, text: Any = None, question: Any = None, return_tensors: Any = None, **_: Any
    ) -> BatchFeature:
        """`question` is one for all the images, or one for each."""
        if images is None and (text is None or question is not None):
            raise ValueError("Give images, text, or both. A question needs an image.")
        inputs = {}
        if images is not None:
            listed = images if isinstance(images, list | tuple) else [images]
            pictures = [_picture(image) for image in listed] if isinstance(listed[0], _READABLE) else images
            inputs.update(self.image_processor(pictures, return_tensors="pt"))
        if text is not None:
            inputs.update(self.pad(self.token_ids([text] if isinstance(text, str) else list(text))))
        if question is not None:
            questions = [question] * len(inputs["pixel_values"]) if isinstance(question, str) else list(question)
            inputs["question_ids"], inputs["question_mask"] = self.pad(self.token_ids(questions)).values()
        return BatchFeature(inputs, tensor_type=return_tensors)

    def token_ids(self, texts: list[str]) -> list[list[int]]:
        texts = [text.lower() for text in texts] if self.lower_case else texts
        return self.tokenizer(texts, padding=False, truncation=True, max_length=self.max_text_tokens)["input_ids"]

    def pad(self, ids: list[list[int]]) -> dict[str, list[list[int]]]:
        length = self.max_text_tokens if self.fixed_length else max(map(len, ids))
        return {
            "input_ids": [[*row, *[self.tokenizer.pad_token_id] * (length - len(row))] for row in ids],
            "attention_mask": [[1] * len(row) + [0] * (length - len(row)) for row in ids],
        }

    def batch_decode(self, ids: Any, **_: Any) -> list[str]:
        texts = self.tokenizer.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        decoder = getattr(getattr(self.tokenizer, "backend_tokenizer", None), "decoder", None)
        if type(decoder).__name__ == "WordPiece":  # it forgets which punctuation had spaces around it
            texts = [re.sub(r"(?<=\w) (['/-]) (?=\w)|(?<=\d)([.,]) (?=\d)", r"\1\2", text) for text in texts]
        return [text.strip() for text in texts]


_READABLE = (Image.Image, str, os.PathLike)


def _picture(image: Any) -> Image.Image:
    if isinstance(image, Image.Image):
        return to_rgb(image)
    with Image.open(image) as opened:
        return to_rgb(opened).copy()
