"""Loading a text-to-text model, through the runtime that it is for."""

from pathlib import Path

from burnish.hardware import Machine
from burnish.models.folders import ONNX, runtime_of
from burnish.readers.run_columns import with_run_columns
from burnish.recipes.seq2seq.generator import TextGenerator
from burnish.recipes.seq2seq.runtimes import CTranslate2Generator, OnnxGenerator

_NEW_TOKENS_IF_UNSTATED = 256  # transformers would stop after 20


def load(folder: Path, machine: Machine) -> TextGenerator:
    if runtime := runtime_of(folder):
        return (OnnxGenerator if runtime == ONNX else CTranslate2Generator)(folder, machine)
    from burnish.models.t5.loading import load_text_model, most_positions  # with transformers' models: seconds

    model, tokenizer = load_text_model(folder)
    positions, generation = most_positions(model), model.generation_config
    tokenizer.model_max_length = min(tokenizer.model_max_length, positions or tokenizer.model_max_length)
    if generation.max_new_tokens is None and generation.max_length in (None, 20):
        generation.max_length = None
        generation.max_new_tokens = min(_NEW_TOKENS_IF_UNSTATED, positions or _NEW_TOKENS_IF_UNSTATED)
    return TextGenerator(model.to(machine.device), tokenizer, machine, with_run_columns(folder))
