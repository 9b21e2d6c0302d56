"""A stage in progress: the one loop over steps, for recipes, `fit` and `Trainer` alike."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from typing import Any

import torch

from burnish import console, distributed, signals
from burnish.checkpoints import in_memory
from burnish.config.shared import Settings
from burnish.engine import rng
from burnish.engine.course import Course, Measure, Progress
from burnish.engine.feeds import StepData
from burnish.engine.ledger import Ledger
from burnish.engine.module_state import evaluating, has_lazy_parts
from burnish.engine.monitors import Monitors, diagnose
from burnish.engine.stopping import held_for_saving
from burnish.engine.tally import Tally
from burnish.engine.update import OutOfMemory, StepResult, Updater
from burnish.errors import Diverged, Interrupted, MachineError
from burnish.hardware import Machine, is_out_of_memory
from burnish.hardware.memory import HeapBound
from burnish.hardware.sharding import local

MOST_SKIPS_IN_A_ROW = 5
_LONG_STEP = 0.02  # seconds; a shorter step frees too little memory to be worth a look


class Training:
    def __init__(self, course: Course, ledger: Ledger, machine: Machine, settings: Settings) -> None:
        self.course, self.ledger, self.machine, self.saving = course, ledger, machine, settings.checkpoint
        self.journal = ledger.journal
        self.updater = Updater(course.placement, course.optimization, course.clip)
        self.monitors = Monitors(course.placement, settings.monitor, self.journal, course.probe_batch)
        self.tally = Tally(self.journal)
        self.progress = Progress()
        self._in_flight: list[StepResult] = []
        self._signal = signals.HeldSignal()
        self._asked = self._overdue = 0
        """What the ranks last agreed on: the signal that any of them has had, and whether it is time to save."""
        self.stopped_together = True
        """Whether all ranks left the loop at the same point, so that they can still gather the weights."""
        self._bound_heap = HeapBound()
        self._news: list[str] = []
        self._saved_at, self._save_due, self._unsaved = time.monotonic(), False, False

        state = ledger.enter(course.name)
        self._require_space()
        if state is not None:
            self._load(state)
        elif self.journal.steps == 0:
            self.progress.validation_due = course.validate_start
            self._save_due = self._unsaved = not has_lazy_parts(course.task)

    @property
    def stopped_early(self) -> bool:
        return self.course.patience is not None and self.progress.validations_since_best >= self.course.patience

    @property
    def finished(self) -> bool:
        epochs = self.course.epochs
        return (epochs is not None and self.progress.epoch >= epochs) or self.stopped_early

    def run(self) -> None:
        """Train to the end of the course."""
        with self._stoppable():
            self._catch_up()
            while not self.finished:
                self._train_epoch()
                self._catch_up()

    def run_epoch(self) -> float:
        """One epoch of an open-ended course, saved at its end. The caller may then `run_validation`."""
        with self._stoppable():
            self._catch_up()
            self._train_epoch()
            at = self.progress
            self.tally.log_line(at.step, at.epoch)
            if at.epoch.bit_count() == 1:  # any epoch may be the last, and a look after each would cost too much
                self.monitors.inspect(at.step)
            self._tell_news()
            self._save()
        return at.epoch_loss

    def run_validation(self, measure: Measure) -> dict[str, float]:
        """Only the first validation after an epoch moves the schedule and picks the best checkpoint."""
        with self._stoppable():
            counts = self.progress.validation_due
            figures = self._validate(measure)
            self._tell_news()
            if counts:
                self._save()
        return figures

    @contextmanager
    def _stoppable(self) -> Iterator[None]:
        self._asked, self.stopped_together = 0, self.machine.world_size == 1
        try:
            with held_for_saving() as self._signal:
                yield
                self.ledger.finish_saving()
                self._stop_if_asked()
            self.stopped_together = True
        except (Diverged, Interrupted) as error:
            self.stopped_together |= isinstance(error, Diverged) or bool(self._asked)
            raise
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise MachineError(
                f"{self.machine.device} ran out of memory after step {self.journal.steps}, in validation or in the "
                "optimizer. Validate in smaller batches, train fewer parameters, or use a device with more memory."
            ) from error

    def _train_epoch(self) -> None:
        course, at = self.course, self.progress
        length = course.feed.epoch_length(at.step, at.position)
        title = f"{course.name}, epoch {at.epoch + 1}" + (f"/{course.epochs}" if course.epochs else "")
        self.updater.begin_epoch()
        with console.progress(title, length or 0, at.position) as advance:
            started = time.perf_counter()
            for data in self._fetched():
                waited = time.perf_counter() - started
                ends_epoch = at.position + 1 == length
                self._step(data, is_last=ends_epoch and at.epoch + 1 == course.epochs)
                seconds = time.perf_counter() - started
                self.tally.add_time(data.samples, waited, seconds)
                if at.position > 1:  # an epoch's first wait is for its workers to start
                    self.monitors.after_waiting(at.step, waited, seconds, course.feed.advice)
                advance(1, self._settle(leave=int(self.updater.runs_ahead and not self.monitors.inspecting)))
                if seconds > _LONG_STEP:
                    self._bound_heap()
                self._stop_if_asked()
                if not ends_epoch and (at.validation_due or self._save_due or self._overdue):
                    self._catch_up()
                started = time.perf_counter()
        self._settle()
        self._end_epoch(title)

    def _fetched(self) -> Iterator[StepData]:
        at, before = self.progress, self._random_state()
        try:
            yield from self.course.feed.epoch(at.step, at.position)
        except Exception:
            if self.machine.world_size > 1:  # their workers ignore signals, and the other ranks are elsewhere
                raise
            if self._signal.signum is not None and at.position == 0:
                self._load_random_state(before)
            self._stop_if_asked()  # the same signal has ended the loader's workers
            raise

    def _step(self, data: StepData, is_last: bool) -> None:
        course, at = self.course, self.progress
        self.monitors.before_step(at.step, data.micro_batches[0], is_last)
        while (outcome := self._try_update(data)) is None:
            if self.machine.device.type != "cpu":
                torch.get_device_module(self.machine.device).empty_cache()
            pieces, data = len(data.micro_batches), course.feed.in_smaller_pieces(at.step)
            console.warn(
                f"Step {self.journal.steps + 1} ran out of memory, so the micro-batch is halved: the same update now "
                f"takes {len(data.micro_batches)} passes in place of {pieces}."
            )
        self._in_flight.append(outcome)
        at.step += 1
        at.position += 1
        self.journal.steps += 1
        self._unsaved = True
        at.validation_due = _is_multiple(at.step, course.validate_every)
        self._save_due |= _is_multiple(self.journal.steps, self.saving.every_steps)

    def _try_update(self, data: StepData) -> StepResult | None:
        """Returning lets go of the failed attempt's frames, and so of its activations."""
        try:
            return self.updater(data, self.progress.step)
        except OutOfMemory:
            return None

    def _settle(self, leave: int = 0) -> str:
        """Account for the steps whose numbers have arrived. Returns a note for the progress bar."""
        note = ""
        while len(self._in_flight) > leave:
            outcome = self._in_flight.pop(0).read()
            if outcome.applied:
                self.progress.skips_in_a_row = 0
                self.tally.add(outcome)
                note = f"loss {outcome.figures['loss']:.4g}"
            else:
                self._skip(outcome)
            self.monitors.after_step(outcome)
            if _is_multiple(self.journal.first_step + outcome.step + 1, self.course.log_every):
                self.tally.log_line(outcome.step + 1, self.progress.epoch + 1)
        return note

    def _skip(self, outcome: StepResult) -> None:
        at, step = self.progress, outcome.step + 1
        self.journal.skipped_steps += 1
        self.journal.log("skipped", step, {"skipped_steps": self.journal.skipped_steps})
        if outcome.scale_was_too_high:
            return
        at.skips_in_a_row += 1
        hopeless = at.skips_in_a_row >= MOST_SKIPS_IN_A_ROW
        if hopeless or not self.journal.has_found("non_finite"):
            finding = diagnose(self.course.placement, outcome)
            self.journal.find(step, finding)
            if hopeless:
                raise self._diverged(
                    f"{at.skips_in_a_row} steps in a row were not finite", finding.message, finding.advice
                )

    def _diverged(self, what: str, *diagnosis: str) -> Diverged:
        saved = self.ledger.steps
        kept = [f"The last checkpoint, of step {saved[-1]}, holds finite weights."] if saved else []
        return Diverged(" ".join([f"Training diverged at step {self.journal.steps}: {what}.", *diagnosis, *kept]))

    def _end_epoch(self, title: str) -> None:
        course, at = self.course, self.progress
        at.epoch, at.position = at.epoch + 1, 0
        if self.finished:
            self.tally.log_line(at.step, at.epoch)
        at.epoch_loss, in_words = self.tally.log_epoch(at.step, at.epoch)
        self._news.append(f"{title}: {in_words}")
        course.optimization.after_epoch()
        at.validation_due |= course.validate_every is None or self.finished
        self._save_due |= _is_multiple(at.epoch, self.saving.every_epochs)
        self._unsaved = True

    def _catch_up(self) -> None:
        """Do what is due between two steps. What is due is saved too, so a resumed run takes up the same work."""
        course, at = self.course, self.progress
        if at.validation_due and course.validate:
            self._validate(course.validate)
        elif at.validation_due:
            if course.epochs is not None:  # else the caller may validate another time, and the two losses must not mix
                course.optimization.after_validation({"loss": at.epoch_loss})
            at.validation_due, self._unsaved = False, True
        self._tell_news()
        if self.finished:
            self._finish()
        elif self._save_due or self._overdue:
            self._settle()
            if not at.skips_in_a_row:  # such a checkpoint would push out one from before the trouble
                self._save()
        self._stop_if_asked()

    def _finish(self) -> None:
        at = self.progress
        if 0 < at.step == at.skips_in_a_row:
            raise self._diverged("no step was finite", "The warning above says why.")
        if 0 < self.journal.steps == self.journal.skipped_steps:
            raise self._diverged(
                "fp16 skipped every step while it sought its loss scale", "Train for longer, or in bf16."
            )
        if self._unsaved:
            self.tally.log_line(at.step, at.epoch)
            self.monitors.inspect(at.step)
            self._save()

    def _validate(self, measure: Measure) -> dict[str, float]:
        course, at = self.course, self.progress
        self._settle()
        self._bound_heap.release()
        before = self._random_state()
        # It can take long, and it changes nothing. Several ranks stop inside the work that they divide, all at once.
        hasty = signals.stop_at_once() if self.machine.world_size == 1 else nullcontext()
        try:
            with course.placement.plain(), hasty, evaluating(course.task):
                self._confer()
                self._raise_if_asked()
                figures = distributed.broadcast({name: float(value) for name, value in measure().items()})
        except Interrupted as stop:
            self._signal.signum = stop.signum
            self._load_random_state(before)
            self._stop_if_asked()
            raise
        kind = "validation" if at.validation_due else "evaluation"  # a Trainer's further calls may be on test data
        self.journal.log(kind, at.step, {"epoch": at.epoch} | {f"val_{k}": v for k, v in figures.items()})
        in_words = ", ".join(f"{name} {value:.4g}" for name, value in figures.items())
        self._news.append(f"validation {in_words}" if self._news else self._placed(f"validation {in_words}"))
        if at.validation_due:
            at.validation, at.validation_due, self._unsaved = figures, False, True
            course.optimization.after_validation(figures)
            self._rank(figures)
        return figures

    def _placed(self, news: str) -> str:
        return f"{self.course.name}, step {self.journal.steps}: {news}"

    def _rank(self, figures: dict[str, float]) -> None:
        course, at = self.course, self.progress
        if course.metric not in figures:
            return
        score = figures[course.metric] * (1 if course.higher_is_better else -1)
        is_best = self.ledger.score(course.name, self.journal.steps, -math.inf if math.isnan(score) else score)
        at.validations_since_best = 0 if is_best else at.validations_since_best + 1
        training_loss = self.tally.since_validation.take().get("loss")
        self.monitors.after_validation(at.step, figures, course.metric, training_loss)
        if is_best and not self.finished and course.epochs:  # else a save follows anyway
            self._tell_news()
            self._save()

    def _tell_news(self) -> None:
        if self._news:
            console.say("; ".join(self._news))
            self._news.clear()

    def _confer(self) -> None:
        """Signals and clocks differ between ranks, and what the ranks do next must not."""
        is_overdue = time.monotonic() - self._saved_at > 60 * self.saving.every_minutes
        own = (self._signal.signum or 0, is_overdue, self.monitors.is_out_of_time)
        self._asked, self._overdue, self.monitors.resting = distributed.largest(*own)
        self.ledger.notice_saved()

    def _raise_if_asked(self) -> None:
        if self._asked:
            raise Interrupted(self._asked)

    def _stop_if_asked(self) -> None:
        self._confer()
        if self._asked:
            self._settle()
            self._tell_news()
            self._save()
            self.ledger.finish_saving()
            console.say(f"Saved step {self.journal.steps}.")
            self._raise_if_asked()

    def _save(self) -> None:
        if self._unsaved:
            self._refuse_non_finite_weights()
            state = {name: part.state_dict() for name, part in self._parts().items()}
            state |= {"progress": asdict(self.progress), "random": distributed.all_gather(self._random_state())}
            self.ledger.save(self.course.name, self.course.task, state)
        self._saved_at, self._save_due, self._overdue, self._unsaved = time.monotonic(), False, False, False

    def _load(self, state: dict[str, Any]) -> None:
        self.ledger.load(self.course.task, self.journal.steps)
        for name, part in self._parts().items():
            if name in state:
                part.load_state_dict(state[name] if name == "optimization" else in_memory(state[name]))
        self.progress = Progress(**state["progress"])
        rank, before = self.machine.rank, len(state["random"])
        self._load_random_state(in_memory(state["random"][rank if rank < before else 0]))
        if rank >= before:
            rng.part_from_first(rank)
        if before != self.machine.world_size:
            console.say(
                f"The run goes from {before} to {self.machine.world_size} ranks. Each step has the samples that it "
                "would have had, so the result differs only by rounding and by the draws of any dropout."
            )

    def _parts(self) -> dict[str, Any]:
        parts = {"optimization": self.course.optimization, "tally": self.tally, "monitors": self.monitors}
        return parts | ({"scaler": self.updater.scaler} if self.updater.scaler else {})

    def _random_state(self) -> dict[str, Any]:
        return {"generators": rng.capture(self.machine.device), "feed": self.course.feed.state_dict()}

    def _load_random_state(self, state: dict[str, Any]) -> None:
        rng.restore(state["generators"], self.machine.device)
        self.course.feed.load_state_dict(state["feed"])

    def _refuse_non_finite_weights(self) -> None:
        """A finite gradient can still overflow a weight, given an absurd learning rate."""
        named = self.course.task.named_parameters() if self.progress.step else ()
        ruined = distributed.all_gather(next((name for name, param in named if _is_ruined(param)), None))
        if name := next(filter(None, ruined), None):
            raise self._diverged(f"{name} is no longer finite", "Lower the learning rate.")

    def _require_space(self) -> None:
        task = self.course.task
        if not has_lazy_parts(task):
            sizes = {tensor: tensor.numel() * tensor.element_size() for tensor in (*task.parameters(), *task.buffers())}
            trained = sum(size for tensor, size in sizes.items() if tensor.requires_grad)
            distributed.on_rank_zero(lambda: self.ledger.require_space(sum(sizes.values()), 2 * trained))


def _is_ruined(param: torch.nn.Parameter) -> bool:
    if not param.requires_grad or torch.nn.parameter.is_lazy(param):
        return False
    values = local(param).detach()
    return not values.sum().isfinite() and not values.isfinite().all()


def _is_multiple(number: int, every: int | None) -> bool:
    return every is not None and number % every == 0
