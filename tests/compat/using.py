"""A user's programs. Both the old code and today's run them, so they use only the released interface."""

import argparse
import inspect
import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import httpx
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import burnish
from burnish.cli import main

QUERY, QUESTION, TEXTS = "a red circle", "What colour are the shapes?", ["boats with age under 3", "ships over 7"]


def flags(settings):
    def typed(value):
        return "none" if value is None else value if isinstance(value, str) else json.dumps(value)

    return [f"--{name}={typed(value)}" for name, value in settings.items()]


def parser_of(words):
    """The parser that the command line gives these words to, and what is left for it to parse. Nothing is run."""

    class Reached(BaseException):
        pass

    def stop(parser, arguments=None, namespace=None):
        raise Reached(parser, arguments)

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop):
        try:
            main(words)
        except Reached as reached:
            return reached.args
    raise ValueError(f"refused before parsing: {words}")


def parameters_of(function):
    return [
        {"name": name, "kind": each.kind.name, "required": each.default is each.empty}
        for name, each in inspect.signature(function).parameters.items()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]


class ScaledLoss(nn.Module):
    """It has a weight of its own, which checkpoints keep beside the model's."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, y_hat, y):
        return nn.functional.cross_entropy(self.scale * y_hat, y)


def accuracy(y_hat, y):
    return (y_hat.argmax(dim=1) == y).float().mean()


def own_model():
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 3))


def own_loaders():
    x = torch.randn(56, 6, generator=torch.Generator().manual_seed(0))
    y = x[:, :3].argmax(dim=1)
    return DataLoader(TensorDataset(x[:32], y[:32]), 8, shuffle=True), DataLoader(TensorDataset(x[32:], y[32:]), 8)


def own_program(case, out, callbacks=(), settings=None):
    """Train for three epochs of four steps, with `fit` or with a `Trainer`. Returns the model's final weights."""
    torch.manual_seed(0)
    model, loss, (train, val) = own_model(), ScaledLoss(), own_loaders()
    optimizer = torch.optim.AdamW([*model.parameters(), *loss.parameters()], lr=0.01)
    options = {"metrics": {"accuracy": accuracy}, "clip": 1.0, "device": "cpu", "seed": 5, "callbacks": callbacks}
    options |= {"out": out, "resume": True, "settings": {"train.log_every": 1, **(settings or {})}}
    if case == "fit":
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=12)
        options |= {"scheduler": scheduler, "scheduler_step": "step"}
        burnish.fit(model, train, loss, optimizer, val=val, epochs=3, **options)
    else:
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        with burnish.Trainer(model, loss, optimizer, scheduler=scheduler, **options) as trainer:
            if trainer.validation_due:
                trainer.validate(val)
            for _ in range(trainer.epoch, 3):
                trainer.train_epoch(train)
                trainer.validate(val)
    return model.state_dict()


def outputs_of(release, folder):
    """What the loaded model gives for each thing that it can do, on the photos and the clip in `folder`."""
    model, photos = burnish.load(release, device="cpu", precision="fp32"), folder / "photos"
    example = photos / "0.png"

    def ask():
        answers = {"chosen": model.ask(example, QUESTION)}
        with suppress(burnish.BurnishError):  # it may have no decoder
            answers["free"] = model.ask(example, QUESTION, free=True)
        return answers

    uses = {
        "embed": lambda: model.embed(photos).tolist(),
        "embed_texts": lambda: model.embed_texts([QUERY]).tolist(),
        "search": lambda: model.search(photos, QUERY if hasattr(model, "classify") else example, top=3),
        "classify": lambda: model.classify(photos, ["circle", "square"], "a red {}"),
        "caption": lambda: model.caption(photos),
        "ask": ask,
        "generate": lambda: model.generate(TEXTS),
        "narrate": lambda: list(model.narrate(folder / "clip.mp4", segments=2)),
    }
    return {"recipe": model.recipe} | {name: use() for name, use in uses.items() if hasattr(model, name)}


def findings_of(data):
    report = burnish.check(data)
    counts = {name: len(getattr(report, name)) for name in ("refusals", "skipped")}
    return counts | {"splits": sorted(report.splits), "has_warnings": hasattr(report, "warnings")}


def while_serving(words, visit):
    """Run a `burnish serve` command on a free port until `visit(client)` returns, and end it as Ctrl-C would."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    has_ended = threading.Event()

    def visit_and_stop():
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=300) as client:
                while not has_ended.wait(0.05):
                    with suppress(httpx.ConnectError):
                        return visit(client)
        finally:
            if not has_ended.is_set():
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with ThreadPoolExecutor(1) as pool:
        visited = pool.submit(visit_and_stop)
        try:
            code = main([*words, "--port", str(port)])
        finally:
            has_ended.set()
        assert code == 130
        return visited.result()


def answers_of_app(run, folder):
    """For each route that succeeds on this run: its JSON, or else its content type."""
    image = (folder / "photos" / "0.png").read_bytes()
    pages = ["/", "/report", "/docs", "/live/runs", "/live/run", "/static/app.css", "/static/playground.js"]
    gets = [*pages, "/api/runs", "/api/summary", "/api/history?after=3", f"/api/search?query={QUERY}&top=3"]
    posts = ["/api/neighbours?top=3", "/api/caption", f"/api/ask?question={QUESTION}&choice=red&choice=blue"]

    def visit(client):
        replies = {route: client.get(route) for route in [*gets, "/api/images?top=2"]}
        replies |= {route: client.post(route, content=image) for route in posts}
        replies["/api/generate"] = client.post("/api/generate", json={"text": TEXTS[0], "beams": 2})
        if (listed := replies["/api/images?top=2"]).is_success and listed.json():
            replies["/api/images/KEY"] = client.get(listed.json()[0]["url"])
        answers = {route: _content(reply) for route, reply in replies.items() if reply.is_success}
        if (model := client.get("/api/model")).is_success:
            answers["/api/model"] = dict.fromkeys(model.json()["abilities"], True)
        return answers | {"/openapi.json": _routes(client.get("/openapi.json").json())}

    return while_serving(["serve", str(run), "--device", "cpu", "--precision", "fp32"], visit)


def _content(reply):
    kind = reply.headers["content-type"].partition(";")[0]
    return reply.json() if kind == "application/json" else kind


def _routes(schema):
    return {
        f"{method} {path}": {each["name"]: each["in"] for each in operation.get("parameters", [])}
        for path, methods in schema["paths"].items()
        for method, operation in methods.items()
    }
