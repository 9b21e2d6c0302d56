"""The verifying process: a job as a JSON line in, the runner's outputs into files, a JSON line back.

It is started by its path, and imports its neighbours as the package `runners`.
"""

import gc
import json
import os
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any


def _do(job: dict[str, Any]) -> dict[str, Any]:
    import torch
    from safetensors.torch import save_file

    program = Path(job["runner"])
    sys.modules["runners"].__path__ = [str(Path(__file__).parent), str(program.parent)]
    runner = import_module(f"runners.{program.stem}")
    images = [Path(path) for path in job["images"]]
    with torch.no_grad():
        outputs = runner.run(Path(job["folder"]), images, job["texts"], job["options"], job["device"])
    tensors = {name: value for name, value in outputs.items() if isinstance(value, torch.Tensor)}
    save_file({name: value.detach().cpu().contiguous().clone() for name, value in tensors.items()}, job["tensors"])
    return {"texts": {name: value for name, value in outputs.items() if name not in tensors}}


def main() -> None:
    sys.modules["burnish"] = None  # type: ignore[assignment]  # any import of it now fails
    sys.path[:] = [path for path in sys.path if Path(path).resolve() != Path(__file__).resolve().parent]
    sys.modules["runners"] = ModuleType("runners")
    replies = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # whatever a library prints stays out of the replies

    # These take seconds, which pass while the release is being written.
    gc.disable()
    import torch
    import transformers.modeling_utils
    import transformers.processing_utils

    torch.backends.cudnn.allow_tf32 = False
    transformers.utils.logging.disable_progress_bar()
    gc.freeze()  # so that each collection below need not walk through these libraries
    gc.enable()
    for line in sys.stdin:
        try:
            reply = _do(json.loads(line))
        except Exception as error:  # whatever stops a release from loading is the finding
            reply = {"error": f"{type(error).__name__}: {error}"}
        gc.collect()  # the model, before another process maps its weights
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
