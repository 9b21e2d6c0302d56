"""Generating for many inputs at once, with the result that the model's own `generate()` gives for each."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from burnish.models.pretrained import quiet_transformers
from burnish.models.t5.greedy import GreedyT5
from burnish.models.t5.packed import is_plain_t5

Ids = Sequence[int]

_CACHE_BYTES = 1 << 30
_MOST_ROWS = 256
_MOST_PADDED_ROWS_ON_CPU = 32  # `generate` keeps finished rows until the last one ends, so a larger batch wastes more
_WORTH_PREPACKING = 8
_GREEDY_OPTIONS = {
    *("bos_token_id", "decoder_start_token_id", "eos_token_id", "pad_token_id", "max_length", "max_new_tokens"),
    *("num_beams", "use_cache", "output_attentions", "output_hidden_states", "transformers_version"),
}


@torch.no_grad()
def generate_ids(
    model: Any, inputs: Sequence[Ids], beams: int | None = None, advance: Callable[[int], None] | None = None
) -> list[list[int]]:
    """Each input's new tokens, with the end token if one came, in the weights' own precision."""
    config = model.generation_config
    beams, limit = beams or config.num_beams or 1, config.max_new_tokens or config.max_length - 1
    ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    on_cpu = model.device.type == "cpu"
    options = {name for name in config.to_diff_dict() if not name.startswith("_")}
    is_quick = on_cpu and beams == 1 and is_plain_t5(model) and options <= _GREEDY_OPTIONS
    greedy = GreedyT5(model, prepack=len(inputs) >= _WORTH_PREPACKING) if is_quick else None
    most_rows = _MOST_PADDED_ROWS_ON_CPU if on_cpu and not is_quick else _MOST_ROWS

    outputs: list[list[int]] = [[] for _ in inputs]
    with torch.autocast(model.device.type, enabled=False):
        for rows in _batches(inputs, limit, _CACHE_BYTES // (_cache_bytes_per_token(model) * beams), most_rows):
            batch = [inputs[row] for row in rows]
            if greedy:
                generated = greedy(batch, config.decoder_start_token_id, ends, limit)
            else:
                generated = [_up_to_end(ids, ends) for ids in _stock_generate(model, batch, beams)]
            for row, ids in zip(rows, generated):
                outputs[row] = ids
            if advance:
                advance(len(rows))
    return outputs


def padded(flat: Tensor, lengths: Sequence[int], pad_id: int) -> tuple[Tensor, Tensor]:
    """Sequences laid end to end as the rows of a matrix, and the mask of its real tokens."""
    mask = torch.arange(max(lengths), device=flat.device) < torch.tensor(lengths, device=flat.device)[:, None]
    return flat.new_full(mask.shape, pad_id).masked_scatter_(mask, flat), mask


def _batches(inputs: Sequence[Ids], limit: int, most_tokens: int, most_rows: int) -> Iterator[list[int]]:
    """Rows of like length, longest first, so that a lack of memory shows at once."""
    rows = sorted(range(len(inputs)), key=lambda row: -len(inputs[row]))
    first = 0
    while first < len(rows):
        size = max(1, min(most_rows, most_tokens // (len(inputs[rows[first]]) + limit)))
        yield rows[first : first + size]
        first += size


def _cache_bytes_per_token(model: Any) -> int:
    config = model.config.get_text_config(decoder=True)
    return 2 * 4 * getattr(config, "num_hidden_layers", 12) * getattr(config, "hidden_size", 1024)


def _stock_generate(model: Any, batch: Sequence[Ids], beams: int) -> list[list[int]]:
    flat = torch.tensor([token for ids in batch for token in ids], device=model.device)
    input_ids, mask = padded(flat, [len(ids) for ids in batch], model.generation_config.pad_token_id)
    with quiet_transformers():
        return model.generate(input_ids=input_ids, attention_mask=mask.long(), num_beams=beams)[:, 1:].tolist()


def _up_to_end(ids: list[int], ends: Sequence[int]) -> list[int]:
    return ids[: next((place + 1 for place, token in enumerate(ids) if token in ends), None)]
