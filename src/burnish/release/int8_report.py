"""What int8 cost and gained, as a release's manifest keeps it and as its card and the terminal say it."""

from pydantic import BaseModel

from burnish.files import format_bytes
from burnish.readers.names import counted


class TaskResult(BaseModel):
    metric: str
    fp32: dict[str, float]
    int8: dict[str, float]
    interval: tuple[float, float]
    """The paired 95% interval of the change in `metric`."""
    examples: int
    most_loss: float
    tries: int
    """How many int8 models these examples measured."""

    @property
    def loss(self) -> float:
        return round(self.fp32[self.metric] - self.int8[self.metric], 9)

    @property
    def change(self) -> str:
        low, high = self.interval
        return f"{0 - self.loss:+.1f} (95% interval {low:+.1f} to {high:+.1f}, on {self.examples:,} examples)"


class Int8Report(BaseModel):
    instruction_set: str
    threads: int
    sizes: tuple[int, int]
    """The bytes of the weights' files, in fp32 and in int8."""
    seconds: tuple[float, float]
    """For one input, in the same runtime."""
    float_products: list[str]
    float_weights: list[str]
    limits: dict[str, float]
    """How far a later check lets each probe's output be from fp32's, as a share of its length."""
    task: TaskResult | None
    not_checked: str

    def table(self) -> list[list[str]]:
        """Each row has a name, fp32's figure, int8's, and the change."""
        rows = [
            ["size", *map(format_bytes, self.sizes), f"{self.sizes[1] / self.sizes[0]:.0%} of fp32"],
            [
                "one input",
                *(f"{1000 * seconds:.1f} ms" for seconds in self.seconds),
                f"{self.seconds[0] / self.seconds[1]:.1f} times as fast",
            ],
        ]
        if task := self.task:
            rows.insert(0, [task.metric, *(f"{side[task.metric]:.1f}" for side in (task.fp32, task.int8)), task.change])
        return rows

    def notes(self) -> list[str]:
        notes = [f"Measured on a CPU with {self.instruction_set}, on {counted(self.threads, 'thread')}."]
        if self.not_checked:
            notes.append(f"The task was not checked, only agreement with fp32 on drawn probes. {self.not_checked}")
        if self.float_products or self.float_weights:
            notes.append(
                f"By measurement, {len(self.float_weights)} layers stay in float, and {len(self.float_products)} more "
                "compute in it. burnish.json lists them."
            )
        if self.task and self.task.tries > 1:
            notes.append(f"These examples measured {self.task.tries} int8 models, which flatters the last a little.")
        return notes

    def lines(self) -> list[str]:
        rows = [["", "fp32", "int8", ""], *self.table()]
        width = max(len(row[0]) for row in rows)
        return [*(f"  {a:{width}}  {b:>9}  {c:>9}  {d}".rstrip() for a, b, c, d in rows), *self.notes()]
