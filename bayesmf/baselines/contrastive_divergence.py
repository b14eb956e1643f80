"""Contrastive divergence for a restricted Boltzmann machine over ratings."""

from typing import NamedTuple

import numpy as np

from bayesmf.kernels.groups import Groups
from bayesmf.kernels.simd import kernel

_PSEUDO_RATINGS = 5
_BLOCK = 4096


class Machine(NamedTuple):
    """An RBM in float32. Item ``i`` at level ``k`` sends ``terms[k] @ (weights[i] + weights[-1])``.

    Unit 0 is always on, so its weights are the items' biases. Term 0 is constant, so it is the
    conditional input; a withheld rating is a last row of ``terms`` that has only this one.
    """

    weights: np.ndarray
    """(item + 1, term, unit). The last row is shared by all items."""
    hidden_bias: np.ndarray
    level_bias: np.ndarray
    terms: np.ndarray
    """(level + 1, term). It is never trained."""


@kernel
def _up(machine: Machine, items: np.ndarray, levels: np.ndarray, hidden: np.ndarray) -> None:
    """Fill in the probability that each hidden unit is on."""
    weights, hidden_bias, _, terms = machine
    inputs = hidden_bias.copy()
    for term in range(terms.shape[1]):
        total = np.float32(0)
        for n in range(len(items)):
            size, row = terms[levels[n], term], weights[items[n], term]
            total += size
            for j in range(len(inputs)):
                inputs[j] += size * row[j]
        for j in range(len(inputs)):
            inputs[j] += total * weights[-1, term, j]
    for j in range(len(inputs)):
        hidden[j] = 1 / (1 + np.exp(-inputs[j]))
    hidden[0] = 1


@kernel
def _down(machine: Machine, hidden: np.ndarray, users: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Return each pair's probability of each level. Item -1 has only the shared weights."""
    weights, _, level_bias, terms = machine
    chances = np.empty((len(items), len(level_bias)), np.float32)
    for n in range(len(items)):
        units, own = hidden[users[n]], np.float32(items[n] >= 0)
        for k in range(len(level_bias)):
            chances[n, k] = level_bias[k]
        for term in range(1, terms.shape[1]):
            score, row, shared = np.float32(0), weights[items[n], term], weights[-1, term]
            for j in range(len(units)):
                score += (own * row[j] + shared[j]) * units[j]
            for k in range(len(level_bias)):
                chances[n, k] += score * terms[k, term]
        highest, total = chances[n, 0], np.float32(0)
        for k in range(len(level_bias)):
            highest = max(highest, chances[n, k])
        for k in range(len(level_bias)):
            chances[n, k] = np.exp(chances[n, k] - highest)
            total += chances[n, k]
        for k in range(len(level_bias)):
            chances[n, k] /= total
    return chances


@kernel
def infer_hidden(machine: Machine, users: Groups, levels: np.ndarray) -> np.ndarray:
    """Return each user's hidden probabilities, and a last row for a user with no ratings."""
    starts = users.starts
    hidden = np.empty((len(starts), len(machine.hidden_bias)), np.float32)
    for user in range(len(starts)):
        own = slice(starts[user], starts[min(user + 1, len(starts) - 1)])
        _up(machine, users.columns[own], levels[own], hidden[user])
    return hidden


@kernel
def expected_ratings(
    machine: Machine, hidden: np.ndarray, values: np.ndarray, users: np.ndarray, items: np.ndarray
) -> np.ndarray:
    """Return each pair's expected rating, given the value of each level."""
    expected = np.full(len(users), values[0])
    for start in range(0, len(users), _BLOCK):
        some = slice(start, start + _BLOCK)
        chances = _down(machine, hidden, users[some], items[some])
        for n in range(len(chances)):
            for k in range(len(values)):
                expected[start + n] += chances[n, k] * (values[k] - values[0])
    return expected


@kernel
def train_epoch(
    machine: Machine,
    users: Groups,
    levels: np.ndarray,
    order: np.ndarray,
    rate: float,
    shared_rate: float,
    shrink: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Take a step of CD-1 for each user of ``order``, in place.

    Each step on an item's weights also multiplies them by its ``shrink``.
    """
    weights, hidden_bias, level_bias, terms = machine
    seen, dreamt = np.empty_like(hidden_bias), np.empty_like(hidden_bias)
    drawn, withheld = np.empty((1, len(seen)), np.float32), len(level_bias)
    for user in order:
        own = slice(users.starts[user], users.starts[user + 1])
        items, real = users.columns[own], levels[own]
        _up(machine, items, real, seen)
        for j in range(len(seen)):
            drawn[0, j] = rng.random() < seen[j]
        fake, chances = real.copy(), _down(machine, drawn, np.zeros_like(items), items)
        for n in range(len(items)):
            if real[n] != withheld:
                left, level = rng.random(), 0
                while level < withheld - 1 and left > chances[n, level]:
                    left, level = left - chances[n, level], level + 1
                fake[n] = level
        _up(machine, items, fake, dreamt)

        # A user with many ratings must not throw what all users share far off.
        share = shared_rate / (len(items) + _PSEUDO_RATINGS)
        for term in range(terms.shape[1]):
            all_up = all_down = 0.0
            for n in range(len(items)):
                up, down = terms[real[n], term], terms[fake[n], term]
                all_up, all_down = all_up + up, all_down + down
                row, keep, step = weights[items[n], term], shrink[items[n]], np.float32(rate)
                for j in range(len(seen)):
                    row[j] = keep * row[j] + step * (up * seen[j] - down * dreamt[j])
            if term:
                for j in range(len(seen)):
                    weights[-1, term, j] += share * (all_up * seen[j] - all_down * dreamt[j])
        for n in range(len(items)):
            if real[n] != withheld:
                level_bias[real[n]] += share
                level_bias[fake[n]] -= share
        for j in range(len(seen)):
            hidden_bias[j] += 2 * rate * (seen[j] - dreamt[j])
