"""Vectors from JPEG files, with dinov2-small at its own preprocessing. Loading the model is not timed."""

import time
from functools import partial

import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel

import burnish

from .contest import Contest, Result

MODEL = "facebook/dinov2-small"
IMAGES = 96


def photos(options):
    return [str(path) for path in sorted((options.data / "flickr8k" / "Images").iterdir())[:IMAGES]]


def with_burnish(options):
    model, paths = burnish.load(MODEL, device="cpu"), photos(options)
    model.embed(paths[:8])
    started = time.perf_counter()
    vectors = model.embed(paths)
    seconds = time.perf_counter() - started
    encoder = model.encoder
    return Result(
        seconds, len(paths), encoder.network.architecture.flops(encoder.preprocessing.size[0]), outcome=vectors
    )


@torch.inference_mode()
def with_transformers(dtype, options):
    is_emulated = dtype == torch.bfloat16 and not options.bf16
    paths = photos(options)[: 2 if is_emulated else None]
    processor, model = AutoImageProcessor.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL, dtype=dtype)

    def embed(some):
        inputs = processor([Image.open(path) for path in some], return_tensors="pt").to(dtype)
        return model(**inputs).pooler_output.float()

    embed(paths[:8])
    started = time.perf_counter()
    vectors = torch.cat([embed(paths[first : first + 8]) for first in range(0, len(paths), 8)])
    seconds = time.perf_counter() - started
    cosine = torch.cosine_similarity(vectors, torch.from_numpy(options.ours.outcome[: len(paths)])).min()
    return Result(seconds, len(paths), note=f"the least cosine to burnish's vectors is {cosine:.4f}")


CONTESTS = {
    "embed": Contest(
        f"{IMAGES} JPEG files through dinov2-small",
        "images/s",
        {
            "burnish": with_burnish,
            "transformers: fp32, batches of 8": partial(with_transformers, torch.float32),
            "transformers: bf16, batches of 8": partial(with_transformers, torch.bfloat16),
        },
    )
}
