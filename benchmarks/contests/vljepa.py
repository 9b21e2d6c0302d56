"""The time to a recall. burnish's is the whole command from a cold cache: check, evaluations, release and all.

A peer's is its training steps alone. One that has not got there at its limit is stopped, so its time is a lower bound.
"""

import os
import time

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

import burnish
from burnish.config.resolve import resolve
from burnish.data.scenes import write_boards
from burnish.hardware import choose_machine
from burnish.metrics.retrieval import retrieve
from burnish.readers import check_data, read_records
from burnish.recipes.vljepa.encoding import Encoding, padded
from burnish.recipes.vljepa.evaluation import evaluate
from burnish.recipes.vljepa.features import Features

from .contest import Contest, Result

GOAL, IMAGES_FOR_THE_GOAL = 65, 3500
PLAIN_BATCH, PLAIN_RATES, PLAIN_STEPS_A_LOOK, PLAIN_PATIENCE = 8, (1e-3, 3e-4, 1e-4), 300, 21
SIGLIP = "google/siglip2-base-patch16-224"
SIGLIP_BATCH, SIGLIP_STEPS_A_LOOK, SIGLIP_PATIENCE = 32, 4, 6


def use_the_rounds_cache(options):
    os.environ["BURNISH_CACHE"] = str(options.scratch.parent / "cache")


def from_a_cold_cache(options, data, **arguments):
    use_the_rounds_cache(options)
    started = time.perf_counter()
    summary = burnish.train(data, options.scratch / "run", **arguments).summary
    before, after = (summary[when]["mean_recall"] for when in ("before", "after"))
    return Result(time.perf_counter() - started, note=f"mean_recall {before:.1f} to {after:.1f}", outcome=after)


def outcome(seconds, steps, recall, goal):
    verdict = "reached" if recall >= goal else f"stopped short of {goal:.1f}, at"
    return Result(seconds, note=f"{verdict} {recall:.1f} after {steps:,} steps", fell_short=recall < goal)


def small_with_burnish(options):
    folder, few = options.data / "flickr8k", {"train.max_images": IMAGES_FOR_THE_GOAL, "train.device": "cpu"}
    result = from_a_cold_cache(options, folder / "train.csv", val=folder / "val.csv", preset="small", settings=few)
    result.fell_short = result.outcome < GOAL
    return result


def small_in_a_plain_loop(options):
    """Cached features give the same updates as fresh ones, so they count the steps. A sample of real steps is timed."""
    use_the_rounds_cache(options)
    folder = options.data / "flickr8k"
    settings = resolve("vljepa", "small", None, {"data.path": folder / "train.csv", "data.val": folder / "val.csv"})
    data = check_data(settings.data, 0)
    machine = choose_machine("cpu")
    encoding = Encoding.from_settings(settings.of_model, machine, [record.caption for record in data.train])
    model, processor = encoding.model, encoding.processor
    train, val = (Features(encoding, records, data.digests) for records in (data.train, data.val))
    images, texts, random = train.images(), train.texts(), np.random.default_rng(0)
    heads = [*model.predictor.parameters(), *model.target_head.parameters(), model.logit_scale]
    first = [param.detach().clone() for param in heads]

    def afresh(rate):
        for param, values in zip(heads, first):
            param.data.copy_(values)
        return torch.optim.AdamW(heads, rate, fused=True)

    def step(optimizer, is_real=False):
        image_rows, text_rows = train.pairs.captioned[random.integers(len(train.pairs.captioned), size=PLAIN_BATCH)].T
        ids = padded([train.pairs.text_ids[row] for row in text_rows], processor.tokenizer.pad_token_id)
        tokens, vectors = images[image_rows], texts[text_rows]
        if is_real:
            with torch.no_grad():
                pictures = [Image.open(train.pairs.paths[row]) for row in image_rows]
                tokens = model.visual_tokens(processor(images=pictures, return_tensors="pt")["pixel_values"])
                vectors = model.text_vectors(ids, (ids != processor.tokenizer.pad_token_id).long())
        predictions, targets = map(functional.normalize, (model.predictor(tokens), model.target_head(vectors, ids)))
        logits, own = model.logit_scale.exp() * predictions @ targets.T, torch.arange(PLAIN_BATCH)
        (functional.cross_entropy(logits, own) + functional.cross_entropy(logits.T, own)).backward()
        optimizer.step()
        optimizer.zero_grad()

    def recall_after_more_steps(optimizer):
        model.predictor.train()
        with machine.products():
            for _ in range(PLAIN_STEPS_A_LOOK):
                step(optimizer)
        return evaluate(val).metrics["mean_recall"]

    rate = max(PLAIN_RATES, key=lambda rate: recall_after_more_steps(afresh(rate)))
    step(optimizer := afresh(rate), is_real=True)
    started = time.perf_counter()
    for _ in range(options.steps):
        step(optimizer, is_real=True)
    seconds_a_step = (time.perf_counter() - started) / options.steps
    steps, best, optimizer = 0, 0.0, afresh(rate)
    while best < GOAL and steps * seconds_a_step < PLAIN_PATIENCE * options.ours.seconds:
        steps, best = steps + PLAIN_STEPS_A_LOOK, max(best, recall_after_more_steps(optimizer))
    result = outcome(steps * seconds_a_step, steps, best, GOAL)
    result.note += f" at a rate of {rate}, the best of {len(PLAIN_RATES)} at the first look"
    return result


def scenes(options):
    return write_boards(options.scratch / "scenes", train=options.scenes, val=100)


def base_with_burnish(options):
    return from_a_cold_cache(options, scenes(options), settings={"train.device": "cpu"})


def base_with_sentence_transformers(options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    folder, model = scenes(options), SentenceTransformer(SIGLIP, device="cpu")
    train, val = (read_records(str(folder / split)) for split in ("train", "val"))
    loss = MultipleNegativesRankingLoss(model, directions=("query_to_doc", "doc_to_query"))
    optimizer, random = torch.optim.AdamW(model.parameters(), 2e-5, fused=True), np.random.default_rng(0)
    padding = {"text": {"padding": "max_length", "max_length": 64}}  # as SigLIP 2 was trained

    def autocast():
        return torch.autocast("cpu", torch.bfloat16, enabled=options.bf16)

    def step():
        distinct = {train[row].caption: train[row] for row in random.permutation(len(train))}  # no false negatives
        rows = list(distinct.values())[:SIGLIP_BATCH]
        images = model.preprocess([Image.open(row.image) for row in rows])
        texts = model.preprocess([row.caption for row in rows], processing_kwargs=padding)
        with autocast():
            value = loss([images, texts], None)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()

    def measured():
        paths, unit = list(dict.fromkeys(row.image for row in val)), {"normalize_embeddings": True}
        with autocast():
            images = model.encode([Image.open(path) for path in paths], **unit)
            texts = model.encode([row.caption for row in val], processing_kwargs=padding, **unit)
        pairs = np.array([(paths.index(row.image), number) for number, row in enumerate(val)])
        return retrieve(torch.from_numpy(images), torch.from_numpy(texts), pairs).metrics()["mean_recall"]

    steps, seconds, recall, goal = 0, 0.0, 0.0, options.ours.outcome
    while recall < goal and seconds < SIGLIP_PATIENCE * options.ours.seconds:
        model.train()
        started = time.perf_counter()
        for _ in range(SIGLIP_STEPS_A_LOOK):
            step()
        seconds += time.perf_counter() - started
        steps, recall = steps + SIGLIP_STEPS_A_LOOK, measured()
    return outcome(seconds, steps, recall, goal)


CONTESTS = {
    "vljepa-small": Contest(
        f"to mean_recall {GOAL} on Flickr8k",
        "s",
        {
            f"burnish: {IMAGES_FOR_THE_GOAL:,} of the training images": small_with_burnish,
            "the same model in a plain loop: all images, encoded at each step, batch 8, fp32; timed on a sample": (
                small_in_a_plain_loop
            ),
        },
        rounds=1,
    ),
    "vljepa-base": Contest(
        "SigLIP 2 to burnish's recall on drawn scenes",
        "s",
        {
            "burnish": base_with_burnish,
            "sentence-transformers: both towers, 32 distinct captions, fused AdamW at 2e-5, burnish's precision": (
                base_with_sentence_transformers
            ),
        },
        rounds=1,
    ),
}
