"""An image-text model as ONNX: two towers, and graphs that answer and write. This file ships in releases."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from burnish.runtimes.graph import Arrays, Graph, softmax
from burnish.runtimes.images import ImageProcessor, read_json


class ImageTextModel:
    def __init__(self, folder: str | Path, threads: int | None = None) -> None:
        self.config = read_json(Path(folder, "config.json"))
        processor = read_json(Path(folder, "processor_config.json"))
        self.processor = ImageProcessor(processor["image_processor"])
        self.tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
        self.tokenizer.enable_truncation(processor["max_text_tokens"])
        self.tokenizer.no_padding()
        self._length = processor["max_text_tokens"] if processor["fixed_length"] else 0
        self.image_tower, self.text_tower, self.answerer, self.decoder = (
            Graph(Path(folder, f"{name}.onnx"), threads) for name in ("image_tower", "text_tower", "answer", "decoder")
        )

    def embed_images(self, images: Sequence[Any]) -> np.ndarray:
        """Unit vectors. An image is a path, a Pillow image or an array."""
        return self.image_tower.rows(pixel_values=self.processor(images))["embeds"]

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Unit vectors in the same space."""
        return np.concatenate([outputs["embeds"] for outputs in self.read(self.token_ids(texts))])

    def embed_answers(self, images: Sequence[Any], questions: Sequence[str]) -> np.ndarray:
        """For each image and its question, the unit vector of the answer."""
        seen = self.image_tower.rows(pixel_values=self.processor(images))["tokens"]
        pairs = zip(seen, self.read(self.token_ids(questions)), strict=True)
        batches = [{"image_tokens": image[None], "question_tokens": asked["tokens"]} for image, asked in pairs]
        return np.concatenate([outputs["embeds"] for outputs in self.answerer.each(batches)])

    def probabilities(self, vectors: np.ndarray, texts: Sequence[str]) -> np.ndarray:
        """For each vector of an image or an answer, each text's share."""
        return softmax(np.exp(self.config["logit_scale"]) * vectors @ self.embed_texts(texts).T)

    def write(self, vectors: np.ndarray) -> list[str]:
        """Each unit vector as a caption or an answer."""
        texts = self.tokenizer.decode_batch([self._written(vector) for vector in vectors])
        if type(self.tokenizer.decoder).__name__ == "WordPiece":  # it forgets which punctuation had spaces around it
            texts = [re.sub(r"(?<=\w) (['/-]) (?=\w)|(?<=\d)([.,]) (?=\d)", r"\1\2", text) for text in texts]
        return [text.strip() for text in texts]

    def token_ids(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.tokenizer.encode_batch(list(texts))]

    def padded(self, ids: Sequence[list[int]]) -> Arrays:
        """As the text tower takes them. SigLIP's was trained on texts that were all padded to one length."""
        mask = np.arange(self._length or max(map(len, ids))) < np.array([[len(row)] for row in ids])
        tokens = np.full(mask.shape, self.config["text_pad_id"], np.int64)
        tokens[mask] = [token for row in ids for token in row]
        return {"input_ids": tokens, "attention_mask": mask.astype(np.int64)}

    def read(self, ids: Sequence[list[int]]) -> list[Arrays]:
        """The text tower's outputs for each text."""
        return self.text_tower.each([self.padded([row]) for row in ids])

    def _written(self, vector: np.ndarray) -> list[int]:
        """Beam search, ranked at the end by the mean log-probability of a word. Word 0 begins and ends a text."""
        sizes, beams = self.config["text_decoder"], [(0.0, [0])]
        for position in range(sizes["length"]):
            ended = [beam for beam in beams if position and beam[1][-1] == 0]
            if not (writing := [beam for beam in beams if beam not in ended]):
                break
            words = np.array([words for _, words in writing], np.int64)
            following = self.decoder(embeds=np.tile(vector, (len(words), 1)), words=words)["log_probabilities"]
            if not position:
                following[:, 0] = -np.inf
            longer = [
                (score + float(row[word]), [*words, int(word)])
                for (score, words), row in zip(writing, following)
                for word in np.argsort(-row)[: sizes["beams"]]
            ]
            beams = sorted(ended + longer, reverse=True)[: sizes["beams"]]
        _, best = max(beams, key=lambda beam: beam[0] / (1 + np.count_nonzero(beam[1])))
        return [self.config["decoder_token_ids"][word] for word in best if word]
