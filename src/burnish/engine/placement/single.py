"""A task on one device. The other placements add what several ranks need."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

from torch import nn

from burnish.config.shared import ParallelSettings
from burnish.engine.task import Loss, Task
from burnish.errors import InputError
from burnish.hardware import Machine
from burnish.hardware.blocks import Forms, recompute_and_compile
from burnish.hardware.fp8 import use_fp8

Result = TypeVar("Result")


class Placement:
    def __init__(self, task: Task, machine: Machine, settings: ParallelSettings) -> None:
        self.task, self.machine = task, machine
        self.shard_of: dict[nn.Parameter, nn.Parameter] = {}
        """The sharded parameter that stands for each plain one, which is then empty except in evaluation."""
        self._is_plain = False
        self._move()
        changes = settings.changes_blocks or machine.shards > 1
        self._blocks = task.blocks() if changes else []
        self._forms = Forms(module for root in (task, *self._blocks) if changes for module in root.modules())
        try:
            with self._forms.recording():
                self._change(settings)
        except BaseException:
            self._forms.switch(plain=True)
            raise

    def loss(self, batch: Any, step: int) -> Loss:
        return self.task(batch, step)

    def accumulating(self, *, is_last: bool) -> AbstractContextManager[Any]:
        """The context of one micro-batch's forward and backward passes."""
        return nullcontext()

    def call(self, work: Callable[[], Result]) -> Result:
        """Run the task's modules where no backward pass follows. Every rank must run the same blocks."""
        return work()

    @contextmanager
    def plain(self) -> Iterator[None]:
        """For evaluation: inside, the task's `evaluated()` part is whole, and the ranks can each go their own way."""
        self.make_plain()
        try:
            yield
        finally:
            self.make_trainable()

    def make_plain(self) -> None:
        self._forms.switch(plain=True)
        self._is_plain = True

    def make_trainable(self, *, with_changes: bool = False) -> None:
        """`with_changes` keeps whatever was done to the plain weights."""
        self._forms.switch(plain=False)
        self._is_plain = False

    def close(self, *, together: bool = True) -> None:
        """Leave the task plain. After an error the ranks are no longer `together`, and cannot gather anything."""
        if together and not self._is_plain:
            self.make_plain()
        else:
            self._forms.switch(plain=True)

    def _move(self) -> None:
        self.task.to(self.machine.device)

    def _change(self, settings: ParallelSettings) -> None:
        if settings.changes_blocks and not self._blocks:
            raise InputError(
                "parallel.compile, parallel.fp8 and parallel.activation_checkpointing work on a model's blocks, such "
                "as the layers in an nn.ModuleList, and this model trains none. Leave them out."
            )
        if settings.fp8:
            names = {module: name for name, module in self.task.named_modules()}
            use_fp8({names.get(block, f"frozen.blocks.{at}"): block for at, block in enumerate(self._blocks)}, settings)
        recompute_and_compile(self._blocks, settings.activation_checkpointing, compiled=settings.compile)


class TaskWrapper(nn.Module):
    """What DDP and FSDP wrap. They act around `forward`, and this one runs any of the task's methods."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task

    def forward(self, work: Callable[[], Result]) -> Result:
        return work()


def loss_through(entry: nn.Module, task: Task, batch: Any, step: int) -> Loss:
    # As a dict, since both look for the output's tensors, and not every version looks inside a dataclass.
    return Loss(**entry(lambda: vars(task(batch, step))))
