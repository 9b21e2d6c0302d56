"""Holding a run's folder. The first rank does, for all of them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from burnish import distributed
from burnish.api.report import Reporter
from burnish.errors import MachineError
from burnish.runs import RunFolder
from burnish.runs.folder import RunMirror


def run_folder(path: Path, recipe: str) -> RunFolder:
    return (RunMirror if distributed.world().rank else RunFolder)(distributed.broadcast(path), recipe)


@contextmanager
def run_attempt(run: RunFolder, reporter: Reporter, *, resume: bool, sparingly: bool = False) -> Iterator[None]:
    def claim() -> bool:
        held.enter_context(reporter.watching(sparingly=sparingly))
        held.enter_context(run.attempt(resume=resume))
        return run.is_new

    def require_same_folder() -> None:
        if not run.is_held:
            raise MachineError(f"{run.path} is not the same folder on every node. Put the run on a shared file system.")

    with ExitStack() as held, distributed.faults_explained():
        run.is_new = distributed.on_rank_zero(claim)
        if distributed.world().size > 1:
            distributed.together(require_same_folder)
        yield
    distributed.all_gather(None)  # so that every rank finds the run's last status
