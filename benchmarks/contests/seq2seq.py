"""T5-small on Spider: training against Seq2SeqTrainer, on the same rows."""

import json
import random
from functools import partial

import torch
import transformers
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from burnish.api.pipeline import open_training, train_stage
from burnish.config.resolve import resolve
from burnish.hardware import choose_machine
from burnish.process import tuned_for_training
from burnish.readers import check_data
from burnish.recipes.seq2seq.footprint import FlopCount
from burnish.recipes.seq2seq.recipe import Seq2SeqRecipe
from burnish.runs import RunFolder

from .contest import Contest, Result, step_times

MODEL = "google-t5/t5-small"
BATCH, VALIDATION_ROWS = 8, 32
BATCHES_IN_TRAINERS_POOL = 50


def read_rows(path, tokenizer, count):
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    rows = random.Random(0).sample(rows, min(count, len(rows)))
    for row in rows:
        row["input_ids"] = tokenizer(row["input"], truncation=True, max_length=512).input_ids
        row["labels"] = tokenizer(text_target=row["target"], truncation=True, max_length=512).input_ids
    return rows


def grouped_rows(path, tokenizer, steps, size):
    """Batches as Trainer's `group_by_length` forms them from all the data. From a few rows alone it would pad more."""
    pool = BATCHES_IN_TRAINERS_POOL * size
    rows, batches = read_rows(path, tokenizer, -(-steps // BATCHES_IN_TRAINERS_POOL) * pool), []
    for first in range(0, len(rows), pool):
        by_length = sorted(rows[first : first + pool], key=lambda row: len(row["input_ids"]))
        batches += [by_length[start : start + size] for start in range(0, len(by_length), size)]
    chosen = [batches[int((step + 0.5) * len(batches) / steps)] for step in range(steps)]
    random.Random(0).shuffle(chosen)
    return [row for batch in chosen for row in batch]


@torch.no_grad()
def validation_loss(model, rows):
    """By the stock forward pass in fp32, for every contender."""
    total = 0.0
    for row in rows:
        tensors = {key: torch.tensor([row[key]]) for key in ("input_ids", "labels")}
        total += len(row["labels"]) * float(model.eval().forward(**tensors).loss)
    return total / sum(len(row["labels"]) for row in rows)


def spider(options):
    tokenizer, folder = AutoTokenizer.from_pretrained(MODEL), options.data / "spider"
    rows = grouped_rows(folder / "train.jsonl", tokenizer, options.steps, BATCH)
    return rows, read_rows(folder / "val.jsonl", tokenizer, VALIDATION_ROWS)


def trained(model, times, rows, val, flops=None):
    note = f"validation loss {validation_loss(model, val):.3f} after {len(rows)} rows"
    return Result(times[-1] - times[0], len(rows) - BATCH, flops, note)


def with_trainer(arguments, dropout, options):
    rows, val = spider(options)
    model = AutoModelForSeq2SeqLM.from_pretrained(MODEL, dropout_rate=dropout)
    quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
    arguments = {"bf16": options.bf16, **quiet, **arguments}
    trainer = transformers.Seq2SeqTrainer(
        model,
        transformers.Seq2SeqTrainingArguments(str(options.scratch), use_cpu=True, num_train_epochs=1, **arguments),
        train_dataset=[{key: row[key] for key in ("input_ids", "labels")} for row in rows],
        data_collator=transformers.DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained(MODEL), model),
    )
    with step_times() as times:
        trainer.train()
    model = trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    return trained(model, times, rows, val)


def with_burnish(options):
    """The recipe's defaults on the real loop. Its tokenizer is left alone, so that all losses are over the same ids."""
    rows, val = spider(options)
    given = {"model": MODEL, "text.add_characters": False, "data.keep_overlap": True}
    given |= {"train.epochs": 1, "train.batch_size": BATCH, "train.device": "cpu"}
    for key, some in (("data.path", rows), ("data.val", val)):
        given[key] = options.scratch / f"{key}.jsonl"
        given[key].write_text("\n".join(json.dumps({key: row[key] for key in ("input", "target")}) for row in some))
    settings = resolve("seq2seq", overrides=given)
    data, machine = (
        check_data(settings.data, settings.seed),
        choose_machine(settings.train.device, settings.train.precision),
    )
    recipe = Seq2SeqRecipe(settings, data, machine)
    recipe.plan(None)
    # Trainer's first batch, off the clock, is the first rows. Those that follow are mixed as the recipe mixes them.
    assert len(data.train) == len(rows)
    order = [*range(BATCH), *random.Random(0).sample(range(BATCH, len(rows)), len(rows) - BATCH)]
    recipe.batches.order.indices = lambda step: order[step * BATCH : (step + 1) * BATCH]
    (stage,) = recipe.stages()
    stage.validate = None
    with RunFolder(options.scratch / "run", "seq2seq").attempt(resume=False) as run:
        run.begin(settings.model_dump(mode="json"), data.fingerprint)
        with tuned_for_training(), open_training(run, settings) as checkpoints, step_times() as times:
            train_stage(stage, checkpoints, machine, settings)
    flops = 3 * FlopCount(recipe.model).forward(recipe.text.inputs.lengths[BATCH:], recipe.text.targets.lengths[BATCH:])
    return trained(recipe.model, times, rows, val, flops)


BEST = {"per_device_train_batch_size": BATCH, "learning_rate": 1e-3, "optim": "adamw_torch_fused"}
BEST |= {"train_sampling_strategy": "sequential"}  # the rows are grouped already
LAPTOP = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "learning_rate": 3e-4, "bf16": False}

CONTESTS = {
    "seq2seq": Contest(
        f"T5-small on Spider, batch {BATCH}, after the first step",
        "samples/s",
        {
            "burnish": with_burnish,
            "Seq2SeqTrainer at its best: grouped by length, no dropout, fused AdamW at 1e-3, burnish's precision": (
                partial(with_trainer, BEST, 0.0)
            ),
            "Seq2SeqTrainer on a laptop: 1 x 8, fp32, dropout, 3e-4": partial(with_trainer, LAPTOP, 0.1),
        },
    ),
}
