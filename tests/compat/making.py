"""The program that the old code runs: it makes each case named on the command line, in the working folder.

A case's folder gets its runs and releases, and last of all `facts.json`, with what the old code said of them.
"""

import io
import json
import os
import shutil
import signal
import sys
from contextlib import ExitStack, nullcontext, redirect_stdout, suppress
from functools import cache
from importlib import import_module
from itertools import chain, product
from pathlib import Path

import av
import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

import burnish
import burnish.cli
from burnish.data.scenes import write_scenes
from tests.compat import promised, using

STEPS = 10
STOPS = (7, STEPS + 1)  # inside the main stage, after its first epoch; and inside the next stage, if there is one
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
    if burnish.Run(run).summary["status"] == "interrupted":
        train(run, [])
    epoch_ends = [line["step"] for line in burnish.Run(run).history if line["kind"] == "epoch"]
    assert stops[0] > epoch_ends[0] and stops[0] not in epoch_ends, "the first stop must fall inside a later epoch"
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

    stopped = train_with_stops(lambda out, calls: burnish.train(out=out, callbacks=calls, **request), folder, STOPS)
    run, checkpoint = folder / "finished", f"checkpoints/step-{STEPS:06d}"
    burnish.export(run / checkpoint, folder / "of-checkpoint")
    shutil.copytree(os.environ["BURNISH_CACHE"], folder / "cache")
    for name in OTHER_FORMATS.get(case, ()):
        burnish.export(run, folder / name, format=name)
    model, outputs = burnish.load(run), using.outputs_of(run, folder)
    return {
        "request": request,
        "stopped": stopped,
        "releases": ["finished/release", "of-checkpoint", *OTHER_FORMATS.get(case, ())],
        "outputs": outputs,
        "checkpoint": {"path": checkpoint, "outputs": using.outputs_of(folder / "of-checkpoint", folder)},
        "check": using.findings_of(data),
        "methods": {name: using.parameters_of(getattr(model, name)) for name in outputs if name != "recipe"},
        "metrics": burnish.evaluate(run, data, settings={"train.device": "cpu", "train.precision": "fp32"}),
        "app": using.answers_of_app(run, folder),
    }


def program_case(case, folder):
    stopped = train_with_stops(lambda out, callbacks: using.own_program(case, out, callbacks), folder, (6, 8))
    save_file(using.own_program(case, folder / "finished"), folder / "final.safetensors")
    return {"stopped": stopped, "app": using.answers_of_app(folder / "finished", folder)}


def interface_case(case, folder):
    presets = {
        recipe: {name: printed_by("presets", recipe, "--preset", name)[recipe]["settings"] for name in own["presets"]}
        for recipe, own in printed_by("presets").items()
    }
    settings = {name for own in presets.values() for name in own["tiny"]}
    (commands,) = [action.choices for action in using.parser_of(["--help"])[0]._actions if action.choices]
    return {
        "signatures": {module: dict(signatures_in(module)) for module in promised.PROMISED},
        "commands": [words for command in commands for words in ways_to_call(command)],
        "presets": presets,
        "switches": sorted(filter(is_switch, settings)),
    }


def printed_by(*words):
    with redirect_stdout(io.StringIO()) as printed:
        assert burnish.cli.main([*words, "--json"]) == 0
    return json.loads(printed.getvalue())


def is_switch(setting):
    """Whether its flag needs no value."""
    with suppress(ValueError):
        return using.parser_of(["train", f"--{setting}"])


def signatures_in(module):
    for name, listed in promised.names_in(module).items():
        if listed is not None:
            parameters = using.parameters_of(promised.find(module, name))
            if listed:
                known = {each["name"]: each for each in parameters}
                kinds = [(word, {"kind": "KEYWORD_ONLY"} if word.endswith("=") else {}) for word in listed.split(", ")]
                parameters = [known[word.rstrip("=")] | kind for word, kind in kinds]
            yield name, parameters


def ways_to_call(command):
    """The command with what it requires and one thing more: each flag in each spelling, with each choice."""

    def spellings(action):
        counts = {0: [0], "+": [1, 3], "*": [1, 3]}.get(action.nargs, [1])
        for flag, value, count in product(action.option_strings or [None], action.choices or ["1"], counts):
            yield [flag] * bool(flag) + [value] * count

    actions = [action for action in using.parser_of([command])[0]._actions if action.dest != "help"]
    for action in actions:
        for words in spellings(action):
            parts = [words if each is action else next(spellings(each)) for each in actions if each.required]
            yield [command, *chain(*parts), *([] if action.required else words)]
    required = [command, *chain(*(next(spellings(each)) for each in actions if each.required))]
    if "--data.strict=true" not in using.parser_of([*required, "--data.strict=true"])[1]:  # it takes settings
        yield [*required, "--data.strict=true"]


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
    makers = {"fit": program_case, "trainer": program_case, "interface": interface_case}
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
