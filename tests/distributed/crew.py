"""Ranks that stay alive between tests. Each is forked from a server that has imported torch and transformers once."""

import multiprocessing
import os
import sys
import traceback
from contextlib import ExitStack, nullcontext
from functools import cache

from burnish.api.launch import ON_LOOPBACK, loopback_store

PRELOADED = [
    *(f"burnish.recipes.{name}" for name in ("dino", "refine", "seq2seq", "vljepa")),
    *("burnish.api.fit", "burnish.api.pipeline", "burnish.api.train", "pytest", "tensorboard.summary"),
    *("torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"),
]
_PATIENCE = 240


class Crew:
    def __init__(self, size, folder, ranks_on_node=None):
        """With `ranks_on_node`, it acts as several nodes, each with a cache of its own."""
        self._store, on_node = loopback_store(), ranks_on_node or size
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        self.folder, self.processes, self._pipes = folder, [], []
        for rank in range(size):
            environment = {
                "RANK": rank,
                "WORLD_SIZE": size,
                "LOCAL_RANK": rank % on_node,
                "LOCAL_WORLD_SIZE": on_node,
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": self._store.port,
                "TORCHELASTIC_USE_AGENT_STORE": True,
                **ON_LOOPBACK,
                "BURNISH_CACHE": folder / f"cache-{rank // on_node}",
                "CUDA_VISIBLE_DEVICES": "",
            }
            own, other = context.Pipe()
            self.processes.append(context.Process(target=_serve, args=(other, environment, self._output(rank))))
            self.processes[-1].start()
            other.close()
            self._pipes.append(own)

    def attempt(self, function, *args, **kwargs):
        """What the call returned or raised on each rank; None for a rank that died."""
        for rank, pipe in enumerate(self._pipes):
            self._output(rank).write_text("")
            pipe.send((function, args, kwargs))
        return [self._answer(pipe) for pipe in self._pipes]

    def run(self, function, *args, **kwargs):
        results = self.attempt(function, *args, **kwargs)
        assert not any(isinstance(result, BaseException) for result in results), self.everything_said()
        return results

    def said(self, rank=0):
        """Since the last call began."""
        return self._output(rank).read_text()

    def everything_said(self):
        return "\n".join(f"rank {rank}:\n{self.said(rank)}" for rank in range(len(self._pipes)))

    def close(self):
        for pipe in self._pipes:
            pipe.close()
        for process in self.processes:
            process.join(10)
            process.kill()

    def _answer(self, pipe):
        if not pipe.poll(_PATIENCE):
            self.close()
            raise AssertionError(f"The ranks hang.\n{self.everything_said()}")
        try:
            return pipe.recv()
        except EOFError:
            return None

    def _output(self, rank):
        return self.folder / f"rank-{rank}.txt"


def _serve(pipe, environment, output):
    from burnish.errors import BurnishError
    from burnish.release import fresh_process

    os.environ.update({name: str(value) for name, value in environment.items()})
    for stream in (1, 2):
        os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    multiprocessing.set_start_method("fork", force=True)
    with ExitStack() as stack:
        start = fresh_process.started
        verifier = cache(lambda: stack.enter_context(start()))
        fresh_process.started = lambda: nullcontext(verifier())
        while True:
            try:
                function, args, kwargs = pipe.recv()
            except EOFError:
                return
            try:
                result = function(*args, **kwargs)
            except (BurnishError, KeyboardInterrupt) as error:
                print(f"{type(error).__name__}: {error}", file=sys.stderr)
                result = error
            except Exception as error:
                traceback.print_exc()
                pipe.send(RuntimeError(repr(error)))
                os._exit(1)  # as a real rank would, so that the others do not wait for it
            sys.stdout.flush()
            pipe.send(result)
