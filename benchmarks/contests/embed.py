"""Vectors and labels from Grocery's validation photos, beside the runtimes.

`embed` runs dinov2-small, and `predict` a classifier from it. The clock includes decoding. In the `-command` contests
it includes all else too, from the start of the process, but for converting the model. A peer takes batches of 8 from
the model's own processor, with its runtime's default settings; OpenVINO calibrates on 100 training photos.
"""

import csv
import time
from functools import partial
from statistics import median

import numpy as np

import burnish
from burnish.models.pretrained import local_folder

from .contest import Contest, Result
from .runtimes import NAMES, command, with_peer

BACKBONE = "facebook/dinov2-small"
EVERY_WHEN_WARM, CALIBRATION = 3, 100


def short_run(data, out):
    folder = data / "grocery"
    return str(burnish.train(folder / "train.csv", out, val=folder / "val.csv", recipe="classify", max_steps=50).path)


def photos(options, split, every):
    with (options.data / "grocery" / f"{split}.csv").open() as file:
        rows = list(csv.DictReader(file))[::every]
    paths = [str(options.data / "grocery" / row["image"]) for row in rows]
    (listing := options.scratch / f"{split}.txt").write_text("\n".join(paths))
    return paths, np.array([row["label"] for row in rows]), listing


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def scored(task, outputs, labels, options):
    """The task's metric. Vectors are also held to those of burnish in fp32, on the first 32 photos."""
    if task == "predict":
        return f"accuracy {100 * np.mean(outputs == labels):.1f}"
    cosines = unit(outputs) @ unit(outputs).T - 2 * np.eye(len(outputs))
    paths, _, _ = photos(options, "val", 1 if len(labels) > 500 else EVERY_WHEN_WARM)
    if not (file := options.lasting / f"exact-{len(paths)}.npy").exists():
        np.save(file, burnish.load(BACKBONE, device="cpu", precision="fp32").embed(paths[:32]))
    agreement = (unit(np.load(file)) * unit(outputs[:32])).sum(axis=1).mean()
    return (
        f"nearest photo's label right {100 * np.mean(labels[cosines.argmax(1)] == labels):.1f}; cosine {agreement:.4f}"
    )


def with_burnish(task, precision, options):
    paths, labels, _ = photos(options, "val", EVERY_WHEN_WARM)
    model = burnish.load(BACKBONE if task == "embed" else options.classify_run, device="cpu", precision=precision)

    def timed(some):
        started = time.perf_counter()
        outputs = model.embed(some) if task == "embed" else np.array([row["text"] for row in model.classify(some)])
        return time.perf_counter() - started, outputs

    timed(paths[:8])
    seconds, outputs = timed(paths)
    latency = median(timed([path])[0] for path in paths[:11])
    return Result(seconds, len(paths), note=f"{scored(task, outputs, labels, options)}; one in {1000 * latency:.0f} ms")


def command_of_burnish(task, options):
    paths, labels, _ = photos(options, "val", 1)
    model, out = (
        (BACKBONE, options.scratch / "out.npz")
        if task == "embed"
        else (options.classify_run, options.scratch / "out.csv")
    )
    burnish.load(model, precision="int8")
    words = ["embed" if task == "embed" else "classify", model, options.data / "grocery" / "val.csv", "--out", out]
    seconds, _ = command("-m", "burnish", *words, "--precision", "int8")
    if task == "embed":
        outputs = np.load(out)["embeddings"]
    else:
        outputs = np.array([row["text"] for row in csv.DictReader(out.read_text().splitlines())])
    return Result(seconds, len(paths), note=scored(task, outputs, labels, options))


def with_runtime(task, action, runtime, precision, options):
    paths, labels, listing = photos(options, "val", EVERY_WHEN_WARM if action == "time" else 1)
    model = local_folder(BACKBONE if task == "embed" else options.classify_run)
    calibration = photos(options, "train", 2640 // CALIBRATION)[2]
    whole, own, folder = with_peer("images", action, runtime, precision, model, listing, calibration, options)
    outputs = np.load(folder / "rows.npy")
    if task == "predict":
        outputs = np.array(burnish.load(model).labels)[outputs.argmax(axis=1)]
    note = scored(task, outputs, labels, options) + (f"; one in {1000 * own[1]:.0f} ms" if own else "")
    return Result(own[0] if own else whole, len(paths), note=note)


def peers(task, action, forms):
    named = {"openvino fp32": "its default for an fp32 model, which is bf16 where the CPU has it"}
    return {
        f"{NAMES[runtime]}: {named.get(f'{runtime} {precision}', precision)}": partial(
            with_runtime, task, action, runtime, precision
        )
        for runtime, precision in map(str.split, forms)
    }


FASTEST = ["onnxruntime int8", "openvino fp32", "openvino int8"]
EVERY = ["transformers fp32", "transformers bf16", "onnxruntime fp32", *FASTEST]
CONTESTS = {}
for task, title in (("embed", "vectors by dinov2-small"), ("predict", "labels by a classifier on dinov2-small")):
    ours = {f"burnish: {name}": partial(with_burnish, task, name) for name in ("int8", "auto")}
    CONTESTS[task] = Contest(
        f"{title}, for every third photo, in a warm process",
        "images/s",
        ours | peers(task, "time", EVERY),
        only_with_bf16=("transformers: bf16",),
        shows_memory=False,
    )
    whole = {"burnish: int8": partial(command_of_burnish, task)} | peers(task, "run", FASTEST)
    CONTESTS[f"{task}-command"] = Contest(
        f"{title}, for 829 photos, as a whole command", "images/s", whole, shows_memory=False
    )
