"""The seq2seq recipe: one stage of fine-tuning, measured by what the model generates."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from burnish.console import say, warn
from burnish.data.order import EpochOrder, WindowOrder
from burnish.engine.nested import to_device
from burnish.engine.stage import Stage
from burnish.errors import InputError
from burnish.hardware import Machine
from burnish.metrics.evaluation import Evaluation, percent_of
from burnish.metrics.sql_execution import Databases
from burnish.metrics.text import chrf_of
from burnish.models.t5 import loading
from burnish.models.t5.packed import is_plain_t5
from burnish.planning.footprint import Footprint
from burnish.readers import CheckedData, Record
from burnish.recipes.base import Plan, Recipe
from burnish.recipes.seq2seq import export, scoring, start
from burnish.recipes.seq2seq.data import StreamedPairBatches, TextPairBatches, pack
from burnish.recipes.seq2seq.first_answers import CachingGenerator
from burnish.recipes.seq2seq.footprint import footprint
from burnish.recipes.seq2seq.inference import TextGenerator
from burnish.recipes.seq2seq.planning import Planner
from burnish.recipes.seq2seq.settings import Seq2SeqSettings
from burnish.recipes.seq2seq.task import TextTask
from burnish.release.package import Package

_LONGEST_SUGGESTED_INPUT = 200
_NO_FP16 = "T5 cannot train in fp16: its feed-forward outputs pass fp16's largest number, 65,504, and become NaN."


class Seq2SeqRecipe(Recipe[Seq2SeqSettings]):
    streams = True

    def __init__(self, settings: Seq2SeqSettings, data: CheckedData, machine: Machine) -> None:
        super().__init__(settings, data, machine)
        self.databases = scoring.open_databases(settings.eval)
        self.metric = "execution_accuracy" if self.databases else "chrf"

        self.model, tokenizer, self.added = start.starting_model(settings, data)
        if machine.precision == "fp16" and loading.is_t5_family(self.model):
            if settings.train.asked_for_fp16:
                raise InputError(f"{_NO_FP16} Set train.precision to bf16 or fp32.")
            say(f"{_NO_FP16} This device has no bf16, so the run is in fp32.")
            settings.train.precision = "fp32"
            self.machine = machine = replace(machine, precision="fp32")
        self.generator = CachingGenerator(self.model.to(machine.device), tokenizer, machine, settings.model)
        self.codec, self.start_id = self.generator.codec, self.model.generation_config.decoder_start_token_id
        self.text = start.tokenised(data.train, self.codec, settings.text.max_target_tokens, "training")
        self.held_out = {
            split: scoring.examples_of(records, self.codec, self.databases)
            for split, records in (("val", data.val), ("test", data.test))
            if records
        }
        if self.databases:
            names = (example.database for split in self.held_out.values() for example in split)
            self.data = replace(data, fingerprint=data.fingerprint | self.databases.fingerprint(names))
        packed = machine.device.type == "cpu" and is_plain_t5(self.model) and not settings.parallel.changes_blocks
        self.task = TextTask(self.model, self.codec, packed=packed, scale_lr=settings.train.scale_lr)
        self._report_on_text()

    def plan(self, seconds_left: float | None) -> Plan:
        settings, train, targets = self.settings, self.settings.train, self.text.targets
        settings.text.max_new_tokens = start.answer_limit(self.model, settings.text.max_new_tokens, targets.lengths)
        settings.eval.beams = settings.eval.beams or 1
        first_tokens = {targets[row][0] for row in range(len(targets))}
        first_token = first_tokens.pop() if len(first_tokens) == 1 else None
        loading.generate_whole_answers(self.model, settings.text.max_new_tokens, settings.eval.beams, first_token)

        if train.group_by_length is None:
            train.group_by_length = not (self.task.packed or self.data.stream)
        lengths = self.text.inputs.lengths.tolist() if train.group_by_length else None
        order = EpochOrder(len(targets), train.batch_size, settings.seed, lengths=lengths)
        self.batches = TextPairBatches(self.text.inputs, targets, self.start_id, order)
        if stream := self.data.stream:
            streamed = {**vars(self.batches), "order": WindowOrder(stream, train.batch_size, settings.seed)}
            limit = settings.text.max_target_tokens
            self.batches = StreamedPairBatches(**streamed, stream=stream, codec=self.codec, max_target_tokens=limit)

        planner = Planner(settings, self.machine, self.task, self.batches, list(self.held_out.values()))
        self.steps, seconds = planner.choose(seconds_left)
        loading.set_dropout(self.model, train.dropout or 0.0)
        return Plan({self.model.config.model_type: planner.work.parameters}, self.steps, seconds, planner.notes)

    def footprint(self) -> Footprint:
        return footprint(self.task, self.batches)

    def stages(self) -> Iterator[Stage]:
        settings = self.settings
        if self.machine.shards > 1:  # ranks that skip different layers would gather each other's wrong shards
            loading.drop_no_layer(self.model)
        quick = scoring.subset(self.held_out["val"], settings.eval.quick_examples, settings.seed)
        yield Stage(
            "finetune",
            self.task,
            self.batches,
            self.steps,
            settings.train,
            validate=lambda: self._validate(quick),
            metric=self.metric,
            validate_every=settings.eval.every_steps,
            probe_batch=self._batch_of(quick[:2]),
        )

    def evaluate(self, split: Literal["val", "test"]) -> Evaluation:
        self.task.eval()
        return _evaluation(self.generator, self.held_out[split], self.databases, self.settings)

    def headline(self, totals: np.ndarray) -> float:
        return percent_of(totals) if self.databases else chrf_of(totals)

    def package(self) -> Package:
        return export.package(self.model, self.codec, self.settings.model, self.added, self.text.losses)

    def next_commands(self, run: str) -> list[list[str]]:
        shortest = min((example.input for example in self.held_out["val"]), key=len)
        return [["generate", run, shortest if len(shortest) <= _LONGEST_SUGGESTED_INPUT else "Your input"]]

    @classmethod
    def evaluate_model(
        cls, model: Any, records: list[Record], train: list[Record] | None, settings: Seq2SeqSettings
    ) -> Evaluation:
        databases = scoring.open_databases(settings.eval)
        text = settings.text
        if text.prefix is not None:
            model.codec.prefix = text.prefix
        if tokens := text.max_input_tokens:
            model.codec.tokenizer.model_max_length = start.token_limit(model.model, "max_input_tokens", tokens)
        if tokens := text.max_new_tokens:
            model.model.generation_config.max_new_tokens = start.token_limit(model.model, "max_new_tokens", tokens)
        return _evaluation(model, scoring.examples_of(records, model.codec, databases), databases, settings)

    def _report_on_text(self) -> None:
        if self.added:
            say(f"Added to the tokenizer, which could not write them: {start.listed(self.added)}")
        if self.codec.prefix and self.data.train[0].input is None:
            warn("The data is already tokenised, so text.prefix is not added to it. `generate` will add it to texts.")
        losses = list(self.text.losses)
        for split, records in (("validation", self.data.val), ("test", self.data.test)):
            if records:
                losses += start.tokenised(records, self.codec, None, split).losses
        for loss in losses:
            warn(loss)

    def _validate(self, examples: list[scoring.Example]) -> dict[str, float]:
        size, total, tokens = self.settings.train.micro_batch_size or 1, 0.0, 0
        for first in range(0, len(examples), size):
            batch = to_device(self._batch_of(examples[first : first + size]), self.machine.device)
            with self.machine.autocast():
                total += float(self.task(batch, 0).total)
            tokens += self.task.count(batch)
        return {**scoring.score(self.generator, examples, self.databases, None).metrics, "loss": total / tokens}

    def _batch_of(self, examples: list[scoring.Example]) -> dict[str, Any]:
        labels = [example.labels[0][: self.settings.text.max_target_tokens] for example in examples]
        return pack([example.input_ids for example in examples], labels, self.start_id)


def _evaluation(
    model: TextGenerator, examples: list[scoring.Example], databases: Databases | None, settings: Seq2SeqSettings
) -> Evaluation:
    chosen = scoring.subset(examples, settings.eval.max_examples, settings.seed)
    evaluation = scoring.score(model, chosen, databases, settings.eval.beams)
    if len(chosen) < len(examples):
        evaluation.notes.insert(0, f"The figures come from {len(chosen):,} of the {len(examples):,} examples.")
    return evaluation
