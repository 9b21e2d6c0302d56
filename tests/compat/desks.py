"""For each old page, the files and variables that its code takes for granted, made from a case's data and runs.

A model's name on the Hub is also a relative path, so a tiny release in that place stands in for the download.
"""

import csv
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import timm
import torch
from PIL import Image

import burnish
from tests.compat.using import accuracy, own_loaders, own_model


def captions(old):
    data = Path(old.facts["request"]["data"]) / "train"
    shutil.copytree(data, "photos", ignore=shutil.ignore_patterns("*.jsonl"))
    rows = [
        {"image": f"photos/{row['file_name']}", "caption": row["caption"]} for row in _rows(data / "metadata.jsonl")
    ]
    _write("captions.csv", rows[:48])
    _write("more_captions.csv", rows[48:])
    asked = [{"image": row["image"], "question": "How many?", "answer": row["caption"].split()[0]} for row in rows[::2]]
    _write("questions.jsonl", asked)
    shutil.copy(old.folder / "clip.mp4", "clip.mp4")
    _photos(old, "photo.jpg", "scan.jpg")


def finished_runs(old):
    for name in ("mine", "a", "b"):
        shutil.copytree(old.finished, Path("runs", name))


def images(old):
    for name in ("images", "DATA", "labelled/train"):
        shutil.copytree(old.facts["request"]["data"], name)
    for label in list(Path("labelled/train").iterdir()):
        for image in sorted(label.iterdir())[:3]:
            Path("labelled/val", label.name).mkdir(parents=True, exist_ok=True)
            image.rename(Path("labelled/val", label.name, image.name))
    for name in ("facebook/dinov2-small", "facebook/dinov2-base"):
        shutil.copytree(old.finished / "release", name)
    _photos(old, "example.jpg")


def a_run_at_step_400(old):
    images(old)
    checkpoints = shutil.copytree(old.finished, Path("RUN")) / "checkpoints"
    max(checkpoints.glob("step-*")).rename(checkpoints / "step-000400")


def flat_checkpoint(old):
    network = timm.create_model("vit_small_patch14_dinov2", depth=1, img_size=28)
    torch.save(network.state_dict(), "flat.pt")
    burnish.export("flat.pt", "their-release", mean=(0.707, 0.579, 0.704), std=(0.212, 0.230, 0.178))
    shutil.copytree(old.finished / "release", "my-lab/my-model")


def tiles(old):
    table = Path(old.facts["request"]["data"])
    with table.open(newline="", encoding="utf-8") as file:
        rows = [{"image": str(table.with_name(row["image"])), "label": row["label"]} for row in csv.DictReader(file)]
    for folder in ("tiles", "other"):
        _write(f"{folder}/train.csv", rows[:27])
        _write(f"{folder}/val.csv", rows[27:])
    _write("scans.csv", [{"image": row["image"], "tile": number // 2} for number, row in enumerate(rows)])
    _photos(old, "example.jpg")


def pairs(old):
    rows = _rows(Path(old.facts["request"]["data"]))
    for name in ("pairs.csv", "train.jsonl", "spider/train.jsonl"):
        _write(name, rows[:36])
    for name in ("more_pairs.csv", "val.jsonl", "spider/val.jsonl"):
        _write(name, rows[36:])
    Path("inputs.txt").write_text("one input\nand another\n", encoding="utf-8")
    Path("databases").mkdir()
    with closing(sqlite3.connect("databases/harbour.sqlite")) as database:
        for table in ("boats", "ships"):
            database.execute(f"CREATE TABLE {table} AS SELECT 'one' AS name, 4 AS age, 6 AS size")
    shutil.copytree("databases", "spider/databases")
    shutil.copytree(old.finished / "release", "google-t5/t5-small")


def own_objects():
    model, (train_loader, val_loader) = own_model(), own_loaders()
    optimizer = torch.optim.AdamW(model.parameters())
    names = {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3)}
    names |= {"loss": torch.nn.CrossEntropyLoss(), "accuracy": accuracy, "metrics": {"accuracy": accuracy}}
    return names | {"burnish": burnish, "train_loader": train_loader, "val_loader": val_loader}


def _photos(old, *names):
    for name in names:
        Image.open(old.folder / "photos" / "0.png").save(name)


def _rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def _write(name, rows):
    Path(name).parent.mkdir(exist_ok=True)
    with open(name, "w", newline="", encoding="utf-8") as file:
        if name.endswith(".csv"):
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
