"""Greedy SQL for Spider's validation inputs, in a warm process. A peer takes batches of 32, sorted by length."""

import json
import random
import time
from functools import partial
from statistics import median

import burnish
from burnish.metrics.sql_execution import Databases
from burnish.models.pretrained import local_folder

from .contest import Contest, Result
from .runtimes import NAMES, with_peer

ROWS = 200


def short_run(data, out):
    """Long enough that the model writes SQL, and stops."""
    folder = data / "spider"
    settings = {"eval.max_examples": 64, "eval.databases": folder / "databases", "eval.guided_beams": 0}
    return str(
        burnish.train(folder / "train.jsonl", out, val=folder / "val.jsonl", max_steps=150, settings=settings).path
    )


def questions(options):
    rows = list(map(json.loads, (options.data / "spider" / "val.jsonl").read_text(encoding="utf-8").splitlines()))
    return random.Random(0).sample(rows, ROWS)


def result(seconds, answers, latency, options):
    rows, databases = questions(options), Databases(options.data / "spider" / "databases")
    outcomes = databases.judge([row["db_id"] for row in rows], answers, [[row["target"]] for row in rows])
    judged = [outcome.correct for outcome in outcomes if outcome.correct is not None]
    return Result(
        seconds, ROWS, note=f"execution accuracy {100 * sum(judged) / len(judged):.1f}; one in {1000 * latency:.0f} ms"
    )


def with_burnish(precision, options):
    texts = [row["input"] for row in questions(options)]
    model = burnish.load(options.sql_run, device="cpu", precision=precision)

    def timed(some):
        started = time.perf_counter()
        answers = model.generate(some)
        return time.perf_counter() - started, answers

    latency = median(timed([text])[0] for text in texts[:5])
    return result(*timed(texts), latency, options)


def with_runtime(runtime, precision, options):
    (inputs := options.scratch / "inputs.json").write_text(json.dumps([row["input"] for row in questions(options)]))
    _, own, _ = with_peer("texts", "time", runtime, precision, local_folder(options.sql_run), inputs, inputs, options)
    return result(*own, options)


def contenders(ours, theirs):
    peers = {
        f"{NAMES[runtime]}: {form}": partial(with_runtime, runtime, form) for runtime, form in map(str.split, theirs)
    }
    return {f"burnish: {precision}": partial(with_burnish, precision) for precision in ours} | peers


RUNTIMES = [f"{runtime} {form}" for runtime in ("ctranslate2", "onnxruntime", "openvino") for form in ("int8", "fp32")]
CONTESTS = {
    "generate": Contest(
        f"greedy SQL for {ROWS} of Spider's validation inputs",
        "inputs/s",
        contenders(["int8", "fp32"], ["transformers fp32", *RUNTIMES]),
        rounds=1,
        shows_memory=False,
    ),
    "generate-int8": Contest(
        "the same, beside the fastest peer alone", "inputs/s", contenders(["int8"], RUNTIMES[:1]), shows_memory=False
    ),
}
