"""How often the verdict is `better`, for noise and for real gains, where validation also picks the checkpoint.

    python benchmarks/verdict_rates.py [--trials 1000]

Each model hits each example at random, independently of the others: the case in which picking flatters most. The best
of the candidates is judged against the start, on the same examples. "Uncorrected" judges it as if it were the only one.
"""

import argparse

import numpy as np

from burnish.metrics.evaluation import compare

# Examples, the start's share of hits, what each candidate adds to that, and candidates.
CASES = [
    *((examples, rate, 0.0, count) for examples, rate in ((20, 0.5), (100, 0.5), (400, 0.01)) for count in (1, 5, 20)),
    (30, 0.2, 0.5, 20),
    (100, 0.5, 0.1, 20),
    (100, 0.5, 0.2, 20),
    (400, 0.5, 0.1, 20),
    (400, 0.01, 0.04, 20),
]


def accuracy(counts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return 100 * (weights @ counts[:, 0]) / weights.sum(axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=1000)
    trials, random = parser.parse_args().trials, np.random.default_rng(0)
    print("examples  start  gain  candidates  better  uncorrected")
    for examples, rate, gain, candidates in CASES:
        called = np.zeros(2)
        for _ in range(trials):
            start = random.random((examples, 1)) < rate
            best = max(random.random((candidates, examples, 1)) < rate + gain, key=np.sum)
            called += [compare(start, best, accuracy, counted).verdict == "better" for counted in (candidates, 1)]
        corrected, plain = called / trials
        print(f"{examples:8}  {rate:5.0%}  {gain:4.0%}  {candidates:10}  {corrected:6.1%}  {plain:11.1%}", flush=True)


if __name__ == "__main__":
    main()
