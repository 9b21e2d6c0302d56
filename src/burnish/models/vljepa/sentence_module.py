"""VL-JEPA for sentence-transformers: one module, for images and texts. This file ships in each release."""

from collections.abc import Sequence
from typing import Any

from sentence_transformers.base.modality import infer_batch_modality
from sentence_transformers.base.modules import InputModule
from transformers import AutoModel, AutoProcessor
from transformers.image_utils import load_image


class VLJepaModule(InputModule):
    def __init__(self, path: str, **options: Any) -> None:
        super().__init__()
        # Whoever lets this file run has trusted the folder.
        self.model = AutoModel.from_pretrained(path, trust_remote_code=True, **options)
        self.processor = AutoProcessor.from_pretrained(path, trust_remote_code=True, **options)
        self.tokenizer, self.max_seq_length = self.processor.tokenizer, self.processor.max_text_tokens

    @property
    def modalities(self) -> list[Any]:
        return ["text", "image"]

    def preprocess(self, inputs: Sequence[Any], prompt: str | None = None, **_: Any) -> dict[str, Any]:
        if infer_batch_modality(inputs) == "text":
            return dict(self.processor(text=[(prompt or "") + each for each in inputs], return_tensors="pt"))
        images = [load_image(each) if isinstance(each, str) and "://" in each else each for each in inputs]
        return dict(self.processor(images=images, return_tensors="pt"))

    def forward(self, features: dict[str, Any], **_: Any) -> dict[str, Any]:
        outputs = self.model(**{name: features.get(name) for name in ("input_ids", "pixel_values", "attention_mask")})
        vectors = outputs.text_embeds if outputs.image_embeds is None else outputs.image_embeds
        return {**features, "sentence_embedding": vectors}

    def get_embedding_dimension(self) -> int:
        return self.model.config.embedding_width

    def save(self, output_path: str, *_: Any, **__: Any) -> None:
        self.model.save_pretrained(output_path)
        self.processor.save_pretrained(output_path)

    @classmethod
    def load(cls, model_name_or_path: str, **options: Any) -> "VLJepaModule":  # type: ignore[override]
        passed = {name: options[name] for name in ("token", "revision", "local_files_only") if name in options}
        return cls(model_name_or_path, cache_dir=options.get("cache_folder"), **passed)
