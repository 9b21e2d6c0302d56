import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.data.order import EpochOrder


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(2, 200), st.integers(1, 40), st.booleans(), st.booleans())
def test_an_epoch_visits_each_sample_once_whatever_was_asked_before(samples, batch_size, even, by_length):
    options = {"even": even, "lengths": np.arange(samples) % 7 if by_length else None}
    order = EpochOrder(samples, batch_size, 3, **options)
    steps = range(order.steps_per_epoch, 2 * order.steps_per_epoch)
    order.indices(0)
    batches = [order.indices(step) for step in steps]
    assert sorted(np.concatenate(batches)) == list(range(samples))
    assert EpochOrder(samples, batch_size, 3, **options).indices(steps[-1]).tolist() == batches[-1].tolist()
    if even and batch_size > 1:
        assert min(map(len, batches)) >= 2
    assert max(map(len, batches)) <= (3 if even and batch_size == 2 else batch_size)


def test_epochs_and_seeds_differ():
    firsts = [EpochOrder(50, 50, seed).indices(step).tolist() for seed, step in ((0, 0), (0, 1), (2**32, 0))]
    assert firsts[0] != firsts[1] and firsts[0] != firsts[2]
