"""An ONNX file as a function of arrays, on the CPU. This file ships in releases."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]


def opt_out_of_telemetry() -> None:
    """By default ONNX Runtime reports its use to Microsoft, from the moment that it is imported."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def open_session(model: str | Path | bytes, threads: int) -> Any:
    opt_out_of_telemetry()
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # Windows does not read the variable
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class Graph:
    def __init__(self, path: str | Path, threads: int | None = None) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self.path, self.threads = Path(path), threads or cores or 1
        self._sessions: dict[int, Any] = {}

    def __call__(self, **inputs: np.ndarray) -> Arrays:
        """A batch at once, on all the threads."""
        return _run(self.open(self.threads), inputs)

    def each(self, batches: Sequence[Arrays]) -> list[Arrays]:
        """Side by side, which is faster than sharing every product among the threads."""
        workers = self.threads if 2 * len(batches) > self.threads else 1
        session = self.open(self.threads // workers)
        with ThreadPoolExecutor(workers) as pool:
            return list(pool.map(lambda inputs: _run(session, inputs), batches))

    def rows(self, **inputs: np.ndarray) -> Arrays:
        """Each row by itself. In int8 the rows of a batch would share a scale, and so change each other's results."""
        found = self.each([{name: row[None] for name, row in zip(inputs, rows)} for rows in zip(*inputs.values())])
        return {name: np.concatenate([outputs[name] for outputs in found]) for name in found[0]}

    def open(self, threads: int = 1) -> Any:
        """The session whose runs each take so many threads."""
        if threads not in self._sessions:
            self._sessions[threads] = open_session(self.path, threads)
        return self._sessions[threads]


def _run(session: Any, inputs: Arrays) -> Arrays:
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs)))


def softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)
