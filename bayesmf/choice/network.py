"""A small network that turns signals into a utility, and how it is learned from choice sets."""

from typing import NamedTuple, Self

import numpy as np

from bayesmf.runtime.threads import blocks

UNITS = 32
PRECISION = 15.0
"""Of the Gaussian prior on each weight, for standardised signals."""

BATCH, EPOCHS, STEPS = 64, 12, (100, 1000)
"""Adam takes so many sets at a time, and makes so many passes, within these numbers of steps."""

_RATE, _MOMENTUM, _MEMORY = 0.02, 0.9, 0.99


class Network(NamedTuple):
    """``utility = direct . z + output . max(0, hidden z + hidden_bias)``, for signals ``z``."""

    direct: np.ndarray
    hidden: np.ndarray
    hidden_bias: np.ndarray
    output: np.ndarray

    @classmethod
    def unpack(cls, vector: np.ndarray, signals: int) -> Self:
        """Cut up a vector of all the weights, in the order of the fields."""
        direct, hidden, *others = np.split(vector, [signals, -2 * UNITS, -UNITS])
        return cls(direct, hidden.reshape(UNITS, signals), *others)

    def apply(self, signals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each column's utility, and its hidden units."""
        units = self.hidden @ signals
        units += self.hidden_bias[:, None]
        np.maximum(units, 0, out=units)
        return self.direct @ signals + self.output @ units, units


def utilities(weights: np.ndarray, signals: np.ndarray) -> np.ndarray:
    """Return the utility of each column of signals, under a vector that `learn` found.

    Signals are held within the range that it saw, since nothing is known of the network beyond.
    """
    width = len(signals)
    network, (low, high) = (
        Network.unpack(weights[2 * width :], width),
        weights[: 2 * width].reshape(2, -1, 1),
    )
    parts = (signals[:, at].clip(low, high) for at in blocks(signals.shape[1], 4096))
    return np.hstack([network.apply(x)[0] for x in parts])


class ChoiceSets(NamedTuple):
    """A column for each item that some users could have chosen, and the ``sizes`` of their sets.

    ``inclusion`` is the item's chance of being in the set were it not chosen, over that were it.
    """

    signals: np.ndarray
    inclusion: np.ndarray
    chosen: np.ndarray
    sizes: np.ndarray

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        return cls(*(np.concatenate(each, axis=-1) for each in zip(*parts, strict=True)))

    @property
    def starts(self) -> np.ndarray:
        return self.sizes.cumsum() - self.sizes

    @property
    def choices(self) -> np.ndarray:
        """How many items were chosen from each set."""
        return np.add.reduceat(self.chosen, self.starts, dtype=np.float32)

    def take(self, sets: np.ndarray) -> Self:
        sizes = self.sizes[sets]
        at = np.repeat(self.starts[sets] - sizes.cumsum() + sizes, sizes) + np.arange(sizes.sum())
        return type(self)(self.signals.take(at, 1), self.inclusion[at], self.chosen[at], sizes)


def loss(sets: ChoiceSets, network: Network) -> tuple[float, np.ndarray]:
    """Return minus the log likelihood of the choices, and its gradient.

    Each of a user's ``n`` choices has the weight ``1 / sqrt(n)``, since a list is judged by the
    user and not by the pair. Dividing an item's odds by its chance of inclusion lets a choice set
    stand for all the items, as in sampled softmax.
    """
    starts, counts = sets.starts, sets.choices
    utilities, units = network.apply(sets.signals)
    utilities -= np.log(sets.inclusion)
    utilities -= np.repeat(np.maximum.reduceat(utilities, starts), sets.sizes)
    odds = np.exp(utilities)
    totals, weights = np.add.reduceat(odds, starts), counts**-0.5
    observed = sets.chosen * np.repeat(weights, sets.sizes)
    value = (weights * counts) @ np.log(totals, dtype=float) - observed @ utilities.astype(float)
    residual = odds * np.repeat(weights * counts / totals, sets.sizes) - observed
    inner = (units > 0) * residual
    gradients = (
        sets.signals @ residual,
        (network.output[:, None] * (inner @ sets.signals.T)).ravel(),
        network.output * inner.sum(1),
        units @ residual,
    )
    return value, np.concatenate(gradients)


def learn(
    parts: list[ChoiceSets], prior: np.ndarray, rng: np.random.Generator, *, linear: bool = False
) -> tuple[np.ndarray, list[float]]:
    """Return the signals' ranges and the weights' posterior mode, and each pass's loss a choice.

    ``prior`` has the means of the direct weights, which hold where there is little to learn from.
    If ``linear``, the hidden units start at zero, and so stay there.
    """
    width, others = len(prior), np.zeros(UNITS * (len(prior) + 2))
    if not (parts := [x for x in parts if len(x.sizes)]):
        return np.r_[np.repeat([-np.inf, np.inf], width), prior, others].astype(np.float32), []
    sets = ChoiceSets.join(parts)
    ranges = np.r_[sets.signals.min(1), sets.signals.max(1)]
    centre, sd = np.array([(x.mean(dtype=float), x.std(dtype=float)) for x in sets.signals], "f").T
    sd[sd < 1e-4] = 1
    sets.signals[:] -= centre[:, None]
    sets.signals[:] /= sd[:, None]
    order, total = rng.permutation(len(sets.sizes)), np.sqrt(sets.choices).sum()
    batches = np.array_split(order, -(-len(order) // BATCH))
    mean = np.r_[prior * sd, others].astype(np.float32)
    spread = np.repeat([0, width**-0.5, 0, 0.05], [width, UNITS * width, UNITS, UNITS])
    vector = rng.normal(mean, spread * (not linear)).astype(np.float32)
    passes = -(-int(np.clip(EPOCHS * len(batches), *STEPS)) // len(batches))
    queue = np.hstack([rng.permutation(len(batches)) for _ in range(passes)])
    first, second, losses = np.zeros_like(vector), np.zeros_like(vector), np.zeros(passes)
    for step, batch in enumerate(queue, 1):  # Adam, whose rate falls to zero
        value, gradient = loss(sets.take(batches[batch]), Network.unpack(vector, width))
        gradient = (len(batches) * gradient + PRECISION * (vector - mean)) / total
        first += (1 - _MOMENTUM) * (gradient - first)
        second += (1 - _MEMORY) * (gradient**2 - second)
        rate = _RATE * (1 - step / len(queue)) / (1 - _MOMENTUM**step)
        vector -= rate * first / (np.sqrt(second / (1 - _MEMORY**step)) + 1e-8)
        losses[(step - 1) // len(batches)] += value / total
    direct, hidden, bias, output = Network.unpack(vector, width)
    found = ranges, direct / sd, (hidden / sd).ravel(), bias - hidden @ (centre / sd), output
    return np.concatenate(found), losses.tolist()
