"""DINOv2-small on Kather's tiles and on Grocery: burnish's defaults against full fine-tuning by transformers' Trainer.

A peer trains for a fixed number of epochs, and the goal is its accuracy at the end. Its time is its training alone.
burnish's time runs from the start of the command, with a cold cache, to its first validation at or above the goal.
Both are measured on the same validation images.
"""

import math
import os
import time
from functools import partial

import torch
import transformers
from PIL import Image
from torchvision.transforms import v2

import burnish
from burnish.engine.callbacks import Callback
from burnish.hardware import attention
from burnish.readers import read_records

from .contest import Contest, Result

MODEL = "facebook/dinov2-small"
EPOCHS, BATCH, RATE = 4, 32, 2e-5


class Validations(Callback):
    def __init__(self):
        self.started, self.accuracies = time.perf_counter(), []

    def on_log(self, line):
        if "val_accuracy" in line:
            self.accuracies.append((time.perf_counter() - self.started, line["val_accuracy"]))


def with_burnish(name, options):
    os.environ["BURNISH_CACHE"] = str(options.scratch / "cache")
    train, val = (options.data / name / f"{split}.csv" for split in ("train", "val"))
    seen, settings = Validations(), {"train.device": "cpu"}
    run = burnish.train(train, options.scratch / "run", val=val, recipe="classify", settings=settings, callbacks=[seen])
    course = ", ".join(f"{accuracy:.1f} at {seconds:.0f} s" for seconds, accuracy in seen.accuracies)
    note = f"releases accuracy {run.summary['after']['accuracy']:.1f}, after {course}"
    return Result(time.perf_counter() - seen.started, note=note, outcome=seen.accuracies)


class Decoded(torch.utils.data.Dataset):
    """Decoded beforehand, off the clock."""

    def __init__(self, records, names, transform):
        self.images = [v2.functional.pil_to_tensor(Image.open(record.image).convert("RGB")) for record in records]
        self.labels, self.transform = [names.index(record.label) for record in records], transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return {"pixel_values": self.transform(self.images[index]), "labels": self.labels[index]}


def with_trainer(name, head_rate, side, options):
    train, val = (read_records(str(options.data / name / f"{split}.csv")) for split in ("train", "val"))
    names, processor = (
        sorted({record.label for record in train}),
        transformers.AutoImageProcessor.from_pretrained(MODEL),
    )
    normalise = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(processor.image_mean, processor.image_std)]
    augmented = v2.Compose([v2.RandomResizedCrop(side, (0.5, 1)), v2.RandomHorizontalFlip(), *normalise])
    whole = v2.Compose([v2.Resize((side, side)), *normalise])
    transformers.set_seed(0)
    model = transformers.AutoModelForImageClassification.from_pretrained(
        MODEL, num_labels=len(names), attn_implementation="eager" if attention.fused_bf16_is_slow else "sdpa"
    )
    arguments = transformers.TrainingArguments(
        str(options.scratch),
        use_cpu=True,
        bf16=options.bf16,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        learning_rate=RATE,
        lr_scheduler_type="cosine",
        warmup_steps=0.1,
        weight_decay=0.05,
        optim="adamw_torch_fused",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=Decoded(train, names, augmented))
    head, groups = set(model.classifier.parameters()), []
    for group in trainer.create_optimizer().param_groups:
        for is_head, rate in ((False, RATE), (True, head_rate)):
            groups.append(
                group | {"params": [each for each in group["params"] if (each in head) == is_head], "lr": rate}
            )
    trainer.optimizer = torch.optim.AdamW(groups, fused=True)
    started = time.perf_counter()
    trainer.train()
    seconds, found = time.perf_counter() - started, trainer.predict(Decoded(val, names, whole))
    accuracy = 100 * float((found.predictions.argmax(axis=1) == found.label_ids).mean())
    arrived = min((when for when, ours in options.ours.outcome if ours >= accuracy - 1e-6), default=math.inf)
    course = "never reaches" if arrived == math.inf else f"takes {arrived:.0f} s to reach"
    return Result(seconds, note=f"ends at accuracy {accuracy:.1f}, which burnish {course}", our_seconds=arrived)


def contest(name, head_rate):
    peer = f"Trainer: all weights, {EPOCHS} epochs, batch {BATCH}, fused AdamW at {RATE} and {head_rate} for the head"
    contenders = {
        "burnish: the whole command": partial(with_burnish, name),
        f"{peer}, crops and flips, burnish's precision; 224 px": partial(with_trainer, name, head_rate, 224),
        "the same at 112 px": partial(with_trainer, name, head_rate, 112),
    }
    return Contest(
        f"DINOv2-small on {name.title()}, to the accuracy at which each peer ends", "s", contenders, rounds=1
    )


# A fresh head for 81 classes would not be learned in so few steps at the backbone's rate.
CONTESTS = {"classify-kather": contest("kather", RATE), "classify-grocery": contest("grocery", 1e-3)}
