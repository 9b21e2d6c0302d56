"""The dino recipe's steps alone, from random weights and drawn images, for the benchmarks of memory and of GPUs.

Run as a program it is one rank: bare_steps.py DATA STEPS SETTINGS_AS_JSON. The first rank prints every rank's metrics.
"""

import json
import os
import subprocess
import sys
import time

import numpy as np
from PIL import Image

from burnish import distributed
from burnish.api.launch import ON_LOOPBACK, loopback_store


def draw_images(folder, count, side=256):
    random = np.random.default_rng(0)
    for number in range(count):
        image = Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8)).resize((side, side))
        image.save(folder / f"{number}.jpg")
    return folder


def on_ranks(size, data, steps, settings):
    """Each rank's metrics, from fresh processes."""
    store, command = loopback_store(), [sys.executable, __file__, str(data), str(steps), json.dumps(settings)]
    shared = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port, **ON_LOOPBACK}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": True}
    started = []
    for rank in range(size):
        environment = os.environ | {name: str(value) for name, value in (shared | {"RANK": rank}).items()}
        started.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE))
    printed = [process.communicate()[0] for process in started]
    return None if any(process.returncode for process in started) else json.loads(printed[0])


def take_steps(data, steps, overrides):
    import torch

    from burnish.api.plan import plan_together
    from burnish.api.request import checked_data
    from burnish.config.resolve import resolve
    from burnish.engine.data import StageData
    from burnish.engine.optimization import ScheduledAdamW
    from burnish.engine.step import TrainStep
    from burnish.engine.strategy import apply_strategy
    from burnish.hardware import peak_memory
    from burnish.hardware.sharding import local

    settings = resolve("dino", "scratch", None, {"data.path": data, "train.max_steps": steps, **overrides})
    recipe, _ = plan_together(settings, distributed.in_turn(lambda: checked_data(settings)), time.monotonic())
    recipe.prepare()
    stage, machine = next(recipe.stages()), recipe.machine
    strategy = apply_strategy(stage.task, machine, recipe.settings.parallel)
    optimization = ScheduledAdamW(stage.task.param_groups(), stage.train, steps)
    source = StageData(stage, machine)
    update, seconds = TrainStep(strategy, source, optimization, stage.train.clip), []
    batch = next(source.epoch(0, 0))  # one batch for all steps, so that loading is not timed
    update.begin_epoch()
    for step in range(steps):
        started = time.perf_counter()
        loss = update(batch, step).metrics["loss"]
        if source.micro_batch_size != stage.train.micro_batch_size:
            sys.exit("The micro-batch does not fit in memory.")
        if machine.device.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    moments = [tensor for state in optimization.optimizer.state.values() for tensor in state.values()]
    return {
        "state": sum(local(tensor).nbytes for tensor in (*stage.task.parameters(), *moments)),
        "peak": torch.cuda.max_memory_allocated() if machine.device.type == "cuda" else peak_memory(),
        "images_per_second": batch.samples / float(np.median(seconds[len(seconds) // 2 :])),
        "loss": loss,
    }


if __name__ == "__main__":
    with distributed.joined():
        metrics = distributed.all_gather(take_steps(sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])))
    print(json.dumps(metrics))
