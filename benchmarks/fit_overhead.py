"""What `fit` and its monitors cost, beside a plain loop in the same run.

    python benchmarks/fit_overhead.py [--repeats 3]

The three loops take turns, and each is given its fastest time. The times of `fit` are for the whole call, with its
first and last checkpoint. A difference of a percent between two such times is noise, so the time spent inside the
monitors is also measured directly.
"""

import argparse
import io
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from unittest import mock

import torch
from torch import Tensor, nn

import burnish
from burnish.engine.monitors import Monitors

Batches = list[tuple[Tensor, Tensor]]


def perceptron() -> tuple[nn.Module, Batches]:
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
    return model, batches((64, 784), steps=1000)


def transformer() -> tuple[nn.Module, Batches]:
    block = nn.TransformerEncoderLayer(128, 4, 256, dropout=0.0, batch_first=True, norm_first=True)
    encoder = nn.TransformerEncoder(block, 4, enable_nested_tensor=False)
    return nn.Sequential(encoder, nn.Flatten(), nn.Linear(16 * 128, 10)), batches((16, 16, 128), steps=300)


def batches(shape: tuple[int, ...], steps: int) -> Batches:
    inputs = [torch.randn(shape) for _ in range(steps)]
    return [(x, x.flatten(1)[:, :10].argmax(1)) for x in inputs]


def plain_loop(model: nn.Module, data: Batches, optimizer: torch.optim.Optimizer) -> None:
    for x, y in data:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()


def fit(model: nn.Module, data: Batches, optimizer: torch.optim.Optimizer, monitors: bool) -> None:
    with tempfile.TemporaryDirectory() as out, redirect_stderr(io.StringIO()):
        settings = {"monitor.enabled": monitors}
        burnish.fit(model, data, nn.CrossEntropyLoss(), optimizer, device="cpu", out=out, settings=settings)


@contextmanager
def time_in_monitors() -> Iterator[list[float]]:
    spent, inside = [0.0], [False]

    def timed(method: Callable[..., None]) -> Callable[..., None]:
        def wrapper(*args: object, **kwargs: object) -> None:
            if inside[0]:
                return method(*args, **kwargs)
            inside[0], started = True, time.perf_counter()
            method(*args, **kwargs)
            inside[0], spent[0] = False, spent[0] + time.perf_counter() - started
            return None

        return wrapper

    with ExitStack() as patches:
        for name in ("before_step", "after_step", "after_validation", "inspect"):
            patches.enter_context(mock.patch.object(Monitors, name, timed(getattr(Monitors, name))))
        yield spent


def main() -> None:
    parser = argparse.ArgumentParser(description="Time fit and its monitors against a plain loop.")
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    warm_up = nn.Linear(10, 10)
    fit(warm_up, batches((8, 10), steps=2), torch.optim.AdamW(warm_up.parameters()), monitors=True)

    print(f"CPU, {torch.get_num_threads()} threads, torch {torch.__version__}; fastest of {repeats}")
    print(f"{'model':12} {'steps':>6} {'plain ms':>9} {'fit/plain':>10} {'monitored/plain':>16} {'in monitors':>12}")
    for build in (perceptron, transformer):
        runs: dict[str, list[tuple[float, float]]] = {"plain": [], "fit": [], "monitored": []}
        for name in [*runs] * repeats:
            torch.manual_seed(0)
            model, data = build()
            optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
            with time_in_monitors() as spent:
                started = time.perf_counter()
                if name == "plain":
                    plain_loop(model, data, optimizer)
                else:
                    fit(model, data, optimizer, monitors=name == "monitored")
                runs[name].append((time.perf_counter() - started, spent[0]))
        (plain, _), (bare, _), (monitored, in_monitors) = map(min, runs.values())
        print(
            f"{build.__name__:12} {len(data):6} {1000 * plain / len(data):9.2f} {bare / plain:10.3f} "
            f"{monitored / plain:16.3f} {in_monitors / (monitored - in_monitors):12.1%}"
        )


if __name__ == "__main__":
    main()
