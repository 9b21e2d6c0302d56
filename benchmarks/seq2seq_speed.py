"""burnish against Seq2SeqTrainer and `generate`, on the same rows, each in a process of its own.

    python benchmarks/seq2seq_speed.py TRAIN.jsonl VAL.jsonl [--steps 100] [--generate-with RUN]

The rows need `input` and `target`. Seq2SeqTrainer needs the package accelerate. Only the training steps are timed, the
first included. Everything runs on the CPU.
"""

import argparse
import json
import multiprocessing
import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, Seq2SeqTrainer, Seq2SeqTrainingArguments

import burnish
from burnish.config.resolve import resolve
from burnish.config.shared import TrainSettings
from burnish.engine.loop import Loop
from burnish.hardware import choose_machine, matrix_rate, peak_memory
from burnish.models.pretrained import local_folder
from burnish.readers import check_data
from burnish.recipes.seq2seq import RECIPE
from burnish.recipes.seq2seq.planning import Work
from burnish.runs import open_run

BATCHES_IN_TRAINERS_POOL = 50


def read_rows(path, tokenizer, count):
    rows = [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]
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


def probe_machine():
    machine = choose_machine(TrainSettings(device="cpu"))
    return machine.precision, machine.describe(), matrix_rate(machine, fresh=True)


def with_trainer(options, rows, val, arguments, dropout):
    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            self.started = time.perf_counter()

        def on_step_end(self, *_, **__):
            self.seconds = time.perf_counter() - self.started

    model, clock = AutoModelForSeq2SeqLM.from_pretrained(options.model, dropout_rate=dropout), Clock()
    quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
    with tempfile.TemporaryDirectory() as folder:
        trainer = Seq2SeqTrainer(
            model,
            Seq2SeqTrainingArguments(folder, use_cpu=True, num_train_epochs=1, **quiet, **arguments),
            train_dataset=[{key: row[key] for key in ("input_ids", "labels")} for row in rows],
            data_collator=transformers.DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained(options.model), model),
            callbacks=[clock],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    model = trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    return clock.seconds, peak_memory(), validation_loss(model, val), None


def with_burnish(options, rows, val):
    """The recipe's defaults on the real loop. Its tokenizer is left alone, so that all losses are over the same ids."""
    with tempfile.TemporaryDirectory() as folder:
        given = {"model": options.model, "text.add_characters": False, "data.keep_overlap": True}
        given |= {"train.epochs": 1, "train.batch_size": options.batch_size, "train.device": "cpu"}
        for key, some in (("data.path", rows), ("data.val", val)):
            given[key] = Path(folder, f"{key}.jsonl")
            given[key].write_text("\n".join(json.dumps({key: row[key] for key in ("input", "target")}) for row in some))
        settings = resolve("seq2seq", overrides=given)
        data, machine = check_data(settings.data, settings.seed), choose_machine(settings.train)
        recipe = RECIPE(settings, data, machine)
        recipe.plan(None)
        (stage,) = recipe.stages()
        stage.validate = None
        with open_run(Path(folder, "run"), "seq2seq", resume=False) as run:
            run.begin(settings.model_dump(mode="json"), data.fingerprint)
            with Loop(run, machine, settings) as loop:
                loop.run(stage)
        seconds = sum(line.get("epoch_seconds", 0) for line in run.history)
    work = 3 * len(data.train) * Work(recipe.model).forward(recipe.text.inputs.lengths, recipe.text.targets.lengths)
    return seconds * len(rows) / len(data.train), peak_memory(), validation_loss(recipe.model, val), work / seconds


def generate_with_transformers(folder, texts):
    """In length-sorted batches of 32, which flatters it: its docs do not sort."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForSeq2SeqLM.from_pretrained(folder)
    started, answers = time.perf_counter(), {}
    texts_by_length = sorted(texts, key=lambda text: len(tokenizer(text).input_ids))
    for first in range(0, len(texts), 32):
        some = texts_by_length[first : first + 32]
        inputs = tokenizer(
            [model.config.prefix + text for text in some], padding=True, truncation=True, return_tensors="pt"
        )
        answers.update(zip(some, tokenizer.batch_decode(model.generate(**inputs), skip_special_tokens=True)))
    return time.perf_counter() - started, [answers[text] for text in texts]


def generate_with_burnish(folder, texts):
    model, started = burnish.load(folder, device="cpu"), time.perf_counter()
    answers = model.generate(texts)
    return time.perf_counter() - started, answers


def alone(function, *arguments):
    """burnish tunes the allocator, and peak memory never falls, so no two contenders may share a process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")) as process:
        return process.submit(function, *arguments).result()


def compare_training(options, tokenizer):
    precision, machine, rate = alone(probe_machine)
    rows = grouped_rows(options.train, tokenizer, options.steps, options.batch_size)
    val = read_rows(options.val, tokenizer, options.val_rows)
    laptop = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "learning_rate": 3e-4}
    best = {"per_device_train_batch_size": options.batch_size, "learning_rate": 1e-3, "optim": "adamw_torch_fused"}
    best |= {"bf16": precision == "bf16", "train_sampling_strategy": "sequential"}
    print(f"{machine}, {rate / 1e9:.0f} GFLOP/s; {len(rows)} training rows, {len(val)} validation rows")
    print(f"{'':62}samples/s  burnish is  memory  validation loss")
    ours = None
    for name, contender in {
        "burnish, defaults": (with_burnish, options, rows, val),
        "Trainer, best (grouped by length, no dropout, fused, 1e-3)": (with_trainer, options, rows, val, best, 0.0),
        "Trainer, laptop (1 x 8, fp32, dropout, 3e-4)": (with_trainer, options, rows, val, laptop, 0.1),
    }.items():
        seconds, memory, loss, reached = alone(*contender)
        ours = ours or seconds
        share = f"  ({reached / rate:.0%} of the matrix rate)" if reached else ""
        figures = f"{len(rows) / seconds:9.2f}  {seconds / ours:9.2f}x  {memory / 1e9:3.1f} GB  {loss:15.3f}"
        print(f"{name:62}{figures}{share}", flush=True)


def compare_generation(options, tokenizer):
    texts = [row["input"] for row in read_rows(options.val, tokenizer, options.generate_rows)]
    folder = local_folder(options.generate_with)
    (ours, answers), (theirs, expected) = (
        alone(generate, folder, texts) for generate in (generate_with_burnish, generate_with_transformers)
    )
    print(
        f"generate: burnish {len(texts) / ours:.2f} inputs/s, transformers {len(texts) / theirs:.2f} "
        f"({theirs / ours:.2f}x); {sum(map(str.__eq__, answers, expected))} of {len(texts)} answers are the same"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("val")
    parser.add_argument("--model", default="google-t5/t5-small", help="a model of the T5 family")
    parser.add_argument("--steps", type=int, default=8, help="0 leaves training out")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--val-rows", type=int, default=32)
    parser.add_argument("--generate-with", metavar="RUN", help="also time generation, with this run's release")
    parser.add_argument("--generate-rows", type=int, default=128)
    options = parser.parse_args()
    options.model = str(local_folder(options.model))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    if options.steps:
        compare_training(options, tokenizer)
    if options.generate_with:
        compare_generation(options, tokenizer)


if __name__ == "__main__":
    main()
