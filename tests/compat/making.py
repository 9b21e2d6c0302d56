"""The program that the old code runs: it makes each case named on the command line, in the working folder.

A case's folder gets its runs and releases, and last of all `facts.json`, with what the old code said of them.
"""

import json
import os
import shutil
import signal
import sys
from contextlib import ExitStack, nullcontext, suppress
from functools import cache
from importlib import import_module
from pathlib import Path

import av
import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

import burnish
from burnish.data.scenes import write_scenes
from tests.compat import using

STEPS = 8
STOPS = (5, STEPS + 1)  # inside the main stage's second epoch or a later one, and inside the next stage if there is one
OTHER_FORMATS = {"dino": ("timm", "onnx"), "vljepa": ("onnx",)}


class StopAt(burnish.Callback):
    def __init__(self, step):
        self.step = step

    def on_log(self, line):
        if "loss" in line and line["step"] == self.step:
            signal.raise_signal(signal.SIGTERM)


def train_with_stops(train, folder, stops):
    """Train `finished`, and keep a copy of it as each stop left it. Returns the copies' names."""
    run, copies = folder / "finished", []
    for step in stops:
        with suppress(KeyboardInterrupt):
            train(run, [StopAt(step)])
        if burnish.Run(run).summary["status"] == "interrupted":
            copies.append(shutil.copytree(run, folder / f"stopped-at-{step}").name)
    assert copies
    return copies


def recipe_case(case, folder):
    recipe, _, variant = case.partition("-")
    tiny = import_module(f"tests.recipes.{recipe}.tiny")
    if variant == "questions":
        data = write_scenes(folder / "scenes", train=16, val=6, size=48, questions=True)
    else:
        data = tiny.write_data(folder)
    settings = {**tiny.NOISY, "train.workers": 0, "train.device": "cpu"}
    request = {"data": str(data), "recipe": recipe, "preset": "tiny", "max_steps": STEPS, "settings": settings}

    def train(out, callbacks=()):
        return burnish.train(out=out, callbacks=callbacks, **request)

    stopped = train_with_stops(train, folder, STOPS)
    run = train(folder / "finished").path
    shutil.copytree(os.environ["BURNISH_CACHE"], folder / "cache")
    for name in OTHER_FORMATS.get(case, ()):
        burnish.export(run, folder / name, format=name)
    model, outputs = burnish.load(run), using.outputs_of(run, folder)
    return {
        "request": request,
        "stopped": stopped,
        "releases": ["finished/release", *OTHER_FORMATS.get(case, ())],
        "outputs": outputs,
        "methods": {name: using.parameters_of(getattr(model, name)) for name in outputs if name != "recipe"},
        "metrics": burnish.evaluate(run, data, settings={"train.device": "cpu", "train.precision": "fp32"}),
        "app": using.answers_of_app(run, folder),
    }


def program_case(case, folder):
    stopped = train_with_stops(lambda out, callbacks: using.own_program(case, out, callbacks), folder, (6, 8))
    save_file(using.own_program(case, folder / "finished"), folder / "final.safetensors")
    return {"stopped": stopped, "app": using.answers_of_app(folder / "finished", folder)}


def write_photos_and_clip(folder):
    random = np.random.default_rng(0)
    photos = [Image.fromarray(random.integers(256, size=(3, 3, 3), dtype=np.uint8)).resize((64, 48)) for _ in range(4)]
    (folder / "photos").mkdir()
    with av.open(folder / "clip.mp4", "w") as clip:
        stream = clip.add_stream("mpeg4", rate=2, width=64, height=48)
        for number, photo in enumerate(photos):
            photo.save(folder / "photos" / f"{number}.png")
            for _ in range(3):
                clip.mux(stream.encode(av.VideoFrame.from_image(photo)))
        clip.mux(stream.encode())


def share_one_verifying_process(stack):
    """It saves seconds of imports for each release. A commit that has no such function goes without."""
    with suppress(ImportError, AttributeError):
        module = import_module("burnish.release.fresh_process")
        start = module.started
        process = cache(lambda: stack.enter_context(start()))
        module.started = lambda: nullcontext(process())


def main(cases):
    root = Path.cwd()
    assert Path(burnish.__file__).is_relative_to(root / "source"), f"this is not the old code: {burnish.__file__}"
    assert torch.get_num_threads() == int(os.environ["OMP_NUM_THREADS"])
    os.environ["BURNISH_CACHE"] = str(root / "cache")
    makers = {"fit": program_case, "trainer": program_case}
    with ExitStack() as stack:
        share_one_verifying_process(stack)
        for case in cases:
            folder = root / case
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            write_photos_and_clip(folder)
            facts = makers.get(case, recipe_case)(case, folder)
            (folder / "facts.partial").write_text(json.dumps(facts), encoding="utf-8")
            (folder / "facts.partial").rename(folder / "facts.json")


if __name__ == "__main__":
    main(sys.argv[1:])
