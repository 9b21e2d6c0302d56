"""Beam search as transformers does it by default, over any decoder. One beam is greedy. This file ships in releases."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Step = Callable[[list[int], list[int], int], tuple[Any, Any]]
"""From the earlier row that each row continues, its newest token, and a count, to each row's likeliest next tokens:
their log-probabilities and their ids, (rows, count) each. At first there is a row for each input."""


class _Beam(NamedTuple):
    score: float
    tokens: list[int]
    row: int


def beam_search(
    step: Step, inputs: int, beams: int, opening: Sequence[int], end: int, limit: int
) -> list[list[list[int]]]:
    """Each input's answers, best first, of at most `limit` tokens.

    `opening` is the start token, and then any that each answer must begin with.
    """
    for token in opening[:-1]:
        step(list(range(inputs)), [token] * inputs, 1)
    running = {number: [_Beam(0.0, list(opening), number)] for number in range(inputs)}
    finished: list[list[tuple[float, list[int]]]] = [[] for _ in range(inputs)]
    for length in range(len(opening), limit + 1):
        rows = [beam for own in running.values() for beam in own]
        found = step([beam.row for beam in rows], [beam.tokens[-1] for beam in rows], 2 * beams if beams > 1 else 1)
        following = enumerate(zip(*(side.tolist() for side in found)))
        for number, own in list(running.items()):
            choices = [
                (beam.score + score, token, row, beam.tokens)
                for beam, (row, best) in zip(own, following)
                for score, token in zip(*best)
            ]
            kept, done = [], finished[number]
            for rank, (score, token, row, tokens) in enumerate(sorted(choices, reverse=True)[: 2 * beams]):
                if token != end and length < limit:
                    kept.append(_Beam(score, [*tokens, token], row))
                elif rank < beams:
                    done.append((score / length, [*tokens[1:], token]))
            done[:] = sorted(done, reverse=True)[:beams]
            running[number] = kept[:beams]
            if not kept or (len(done) == beams and kept[0].score / length <= done[-1][0]):
                del running[number]
        if not running:
            break
    return [[tokens for _, tokens in done] or [list(opening[1:])] for done in finished]
