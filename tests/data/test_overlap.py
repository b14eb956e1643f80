import numpy as np

import bayesmf as bmf
from bayesmf.data import pairs


def test_the_count_is_exact_across_blocks(monkeypatch):
    monkeypatch.setattr(pairs, "_BLOCK", 700)
    monkeypatch.setattr(pairs, "_MAX_BITS", 8)  # a coarse sieve, which catches too many
    train = bmf.datasets.simulate(users=200, items=100, ratings=5000)
    users, items = np.random.default_rng(0).integers(-1, 90, (2, 300))
    rated = set(zip(train.user_index, train.item_index, strict=True))
    expected = len(rated & set(zip(users, items, strict=True)))
    assert pairs.count_seen(train, users, items) == expected > 0
