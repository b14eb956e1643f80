"""The numbers inside each kind of fit, and the ratings that they expect."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import expit, ndtri, softmax

from bayesmf.data import Ratings
from bayesmf.data.pairs import Pairs
from bayesmf.errors import DataError
from bayesmf.model.blocks import SIDES
from bayesmf.model.likelihoods.predictive import Predictive
from bayesmf.model.model import Model
from bayesmf.runtime.threads import blocks

BLOCK_ENTRIES = 1 << 21
"""How many draws x pairs are held at once."""

_CACHE_ENTRIES = 1 << 18
_TIE_BREAK = 1e-9  # of the scale


class Predictor(ABC):
    """Predicts from positions in the training ids, with -1 for an unknown id.

    Predictions are in rating units and are not clipped, so that they still rank.
    """

    kind: ClassVar[str]
    """The name under which this class is saved."""

    draws: int = 1

    columns: tuple[str, ...] = ()
    """Those of `Pairs.columns` that predictions depend on."""

    averaged: frozenset[str] = frozenset()
    """Those of `columns` for which an average occasion can stand in."""

    model: Model | None = None

    kinds: ClassVar[dict[str, type["Predictor"]]] = {}

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            Predictor.kinds.setdefault(cls.kind, cls)

    @staticmethod
    def of(tree: xr.DataTree, train: Ratings) -> "Predictor":
        """Restore the kind of predictor that a tree names."""
        if (kind := tree.attrs["predictor"]) not in Predictor.kinds:
            raise DataError(
                f"This bayesmf cannot use a model of the kind {kind!r}. Upgrade bayesmf."
            )
        return Predictor.kinds[kind].restore(tree, train)

    def coefficients(self) -> dict[str, float]:
        """Return any numbers of its own that a summary should list."""
        return {}

    @abstractmethod
    def mean(self, pairs: Pairs) -> np.ndarray:
        """Return the expected rating of each pair."""

    @abstractmethod
    def matrix(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return the expected rating of each of these users for each of these known items.

        The array is new, and the caller may change it.
        """

    def predictive(self, pairs: Pairs) -> Predictive:
        """Return the distribution of each pair's rating. Only a posterior is asked for it."""
        raise NotImplementedError

    def predictives(self, pairs: Pairs) -> Callable[[slice], Predictive]:
        """Do the work that many pairs share, and return `predictive` for any run of them.

        The pairs are in order of user.
        """
        return lambda at: self.predictive(pairs[at])

    def credible(self, pairs: Pairs, predictive: Predictive, tails: Any) -> np.ndarray:
        """Return quantiles of the pairs' expected ratings, given their `predictive`."""
        return np.quantile(predictive.expected.astype(float), tails, axis=0)

    @abstractmethod
    def groups(self) -> dict[str, xr.Dataset]:
        """Return all that `restore` needs, as groups of a DataTree."""

    @classmethod
    @abstractmethod
    def restore(cls, tree: xr.DataTree, train: Ratings) -> Self:
        """Undo `groups`."""


def posterior_in(tree: xr.DataTree, train: Ratings) -> xr.Dataset:
    """Return a saved posterior, once its rows are found to be those of the ratings."""
    posterior = tree["posterior"].to_dataset()
    for side, known in (("user", train.users), ("item", train.items)):
        if side in posterior.dims and not known.equals(posterior.indexes[side]):
            raise ValueError(f"its {side}s are not those of its ratings")
    return posterior


class PointPredictor(Predictor):
    """One whose numbers are a ``posterior`` of one draw, which ``point`` has as plain arrays."""

    def __init__(self, posterior: xr.Dataset) -> None:
        self.posterior = posterior
        self.point = {str(name): x.to_numpy()[0, 0] for name, x in posterior.data_vars.items()}

    def groups(self) -> dict[str, xr.Dataset]:
        return {"posterior": self.posterior}

    @classmethod
    def restore(cls, tree: xr.DataTree, train: Ratings) -> Self:
        return cls(posterior_in(tree, train))


def _nodes(count: int) -> np.ndarray:
    """Return evenly spaced quantiles of a standard normal, stretched to have its variance."""
    quantiles = ndtri((np.arange(count) + 0.5) / count)
    return (quantiles / quantiles.std()).astype(np.float32)[:, None]


_SCORE_NODES = _nodes(32)
# In this order, and mirrored, they are unrelated to the sign and the size of the score's nodes.
_NOISE_NODES = _nodes(16)[(3 * np.r_[0:16, 15:-1:-1] + 10) % 16]


class CompactPredictor(Predictor):
    """A pair's score, and the log of its noise's sd, are independent Gaussians.

    Quantiles of those stand in for draws. An array's last row serves an unknown id or group.
    """

    kind = "compact"
    draws = len(_SCORE_NODES)
    model: Model

    def __init__(self, model: Model, group: xr.Dataset) -> None:
        self.group, self.model = group, model
        self.arrays = {str(name): x.to_numpy() for name, x in group.data_vars.items()}
        self.averaged = frozenset(model.score.columns)
        self.columns = model.score.columns + model.likelihood.columns

    def groups(self) -> dict[str, xr.Dataset]:
        return {"compact": self.group}

    @classmethod
    def restore(cls, tree: xr.DataTree, train: Ratings) -> Self:
        group = tree["compact"].to_dataset()
        if any(group.sizes[f"{x}_row"] != len(getattr(train, f"{x}s")) + 1 for x in SIDES):
            raise ValueError("its rows are not those of its ids")
        return cls(Model.from_dataset(group), group)

    def mean(self, pairs: Pairs) -> np.ndarray:
        return self.predictive(pairs).mean()

    def predictive(self, pairs: Pairs) -> Predictive:
        return self._at(pairs, _SCORE_NODES, _NOISE_NODES)

    def credible(self, pairs: Pairs, predictive: Predictive, tails: Any) -> np.ndarray:
        """The expected rating rises or falls with the score, so its quantiles are the score's."""
        nodes = ndtri(np.reshape(tails, (-1, 1)))
        one, other = (self._at(pairs, x, 0 * x).expected for x in (nodes, -nodes))
        ends = np.where(nodes < 0, np.minimum(one, other), np.maximum(one, other))
        return ends.reshape(*np.shape(tails), len(pairs))

    def matrix(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        if (likelihood := self.model.likelihood).line:
            scores = self.arrays["user_mean"][users] @ self.arrays["item_mean"][items].T
            return likelihood.expected({}, scores, 1.0)
        pairs = Pairs(users.repeat(len(items)), np.tile(items, len(users)))
        parts = blocks(len(pairs), BLOCK_ENTRIES // 16 // self.draws)
        return np.hstack([self.mean(pairs[at]) for at in parts]).reshape(len(users), len(items))

    def _at(self, pairs: Pairs, score_nodes: np.ndarray, noise_nodes: np.ndarray) -> Predictive:
        arrays = self.arrays | {"noise_precision": np.ones(1, np.float32)}
        mean, variance = self._moments(pairs)
        scores = mean + np.sqrt(variance) * score_nodes
        mean, variance = (arrays["user_noise"][pairs.users] + arrays["item_noise"][pairs.items]).T
        weight = np.exp(-2 * (mean + np.sqrt(variance) * noise_nodes))
        weight = weight * self.model.likelihood.weight_of(pairs.columns)
        return self.model.likelihood.predictive(arrays, scores, weight)

    def _moments(self, pairs: Pairs) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the variance of each pair's score."""
        mean, log_variance = (
            np.vecdot(self.arrays[f"user_{x}"][pairs.users], self.arrays[f"item_{x}"][pairs.items])
            for x in ("mean", "log_variance")
        )
        variance = np.exp(log_variance)
        for effect in self.model.score.effects:
            usual, added = self.arrays[f"{effect.name}_average"]
            if set(effect.columns) <= pairs.columns.keys():
                index, value = effect.design(pairs)
                coefficient, own_variance = self.arrays[f"{effect.name}_moments"][index].T
                mean += coefficient * value - usual
                added = own_variance * value**2
            variance += added
        return mean, variance


class BlendPredictor(Predictor):
    """``rating = offset + weight @ members' predictions``. All members number ids alike."""

    kind = "blend"

    def __init__(self, posterior: xr.Dataset, members: Sequence[Predictor]) -> None:
        self.posterior, self.members = posterior, members
        self._offset = posterior["offset"].item()
        weights = posterior["weight"].to_numpy()[0, 0]
        self._used = [(weight, x) for weight, x in zip(weights, members, strict=True) if weight]
        self.columns = tuple(sorted({name for member in members for name in member.columns}))

    def coefficients(self) -> dict[str, float]:
        """Return the offset and each member's weight, by name."""
        weights = self.posterior["weight"][0, 0].to_series()
        return {"offset": self._offset} | {f"weight[{name}]": x for name, x in weights.items()}

    def groups(self) -> dict[str, xr.Dataset]:
        groups = {"posterior": self.posterior}
        for k, member in enumerate(self.members):
            groups[f"member_{k}"] = xr.Dataset(attrs={"predictor": member.kind})
            groups |= {f"member_{k}/{name}": group for name, group in member.groups().items()}
        return groups

    @classmethod
    def restore(cls, tree: xr.DataTree, train: Ratings) -> Self:
        posterior = tree["posterior"].to_dataset()
        nodes = [tree.children[f"member_{k}"] for k in range(posterior.sizes["member"])]
        return cls(posterior, [Predictor.of(node, train) for node in nodes])

    def mean(self, pairs: Pairs) -> np.ndarray:
        total = np.full(len(pairs), self._offset)
        for weight, member in self._used:
            for at in blocks(len(pairs), BLOCK_ENTRIES // member.draws):
                total[at] += weight * member.mean(pairs[at])
        return total

    def matrix(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        total = np.full((len(users), len(items)), self._offset)
        for weight, member in self._used:
            total += weight * member.matrix(users, items)
        return total


class ItemMeans(PointPredictor):
    """``rating = offset + item_bias``, for every user."""

    kind = "item means"

    def __init__(self, posterior: xr.Dataset) -> None:
        super().__init__(posterior)
        # The last entry serves the unknown item's -1.
        self._means = self.point["offset"] + np.append(self.point["item_bias"], 0)

    def mean(self, pairs: Pairs) -> np.ndarray:
        return self._means[pairs.items]

    def matrix(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        return np.tile(self._means[items], (len(users), 1))

    def widened(self, items: pd.Index) -> Self:
        """Return the predictor for these items, of which the last are new and average."""
        added = (0, len(items) - self.posterior.sizes["item"])
        padded = self.posterior.pad(item=added, constant_values=0)
        return type(self)(padded.assign_coords(item=items))


class NoRatings(PointPredictor):
    """Refuses to predict, for a fit to pairs alone."""

    kind = "no ratings"

    def __init__(self, _: xr.Dataset | None = None) -> None:
        super().__init__(xr.Dataset(coords={"chain": [0], "draw": [0]}))

    @staticmethod
    def refuse() -> NoReturn:
        raise DataError(
            "This model was fitted to pairs alone, so it has no ratings to predict. It can "
            "recommend, and its lists can be scored."
        )

    def mean(self, pairs: Pairs) -> np.ndarray:
        self.refuse()

    def matrix(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        self.refuse()


IMPERSONAL = ItemMeans, NoRatings
"""These have no parameters for users, so a fold-in has nothing to solve for."""


class RBMPredictor(PointPredictor):
    """The expected level, given the probabilities of the user's ``hidden`` units.

    The levels' logits are ``level_bias + terms @ (weights[item] + shared_weights) @ hidden[user]``.
    """

    kind = "rbm"

    def __init__(self, posterior: xr.Dataset) -> None:
        super().__init__(posterior)
        point = self.point
        self._levels, self._level_bias = posterior["level"].to_numpy(), point["level_bias"]
        # The last rows serve an unknown id's -1. Term 0 is the same at every level, and cancels.
        idle = np.r_[1, expit(point["hidden_bias"][1:])]
        self._hidden = np.vstack([point["hidden"], idle], dtype=np.float32)
        shared = point["shared_weights"][None, 1:]
        self._weights = np.vstack([point["weights"][:, 1:] + shared, shared])
        self._terms = point["terms"][:, 1:]

    def mean(self, pairs: Pairs) -> np.ndarray:
        users, items, expected = pairs.users, pairs.items, np.empty(len(pairs))
        for at in blocks(len(users), _CACHE_ENTRIES // self._weights[0].size):
            scores = np.einsum("ptu,pu->pt", self._weights[items[at]], self._hidden[users[at]])
            expected[at] = self._expected(scores)
        return expected

    def matrix(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        expected, hidden = np.empty((len(users), len(items))), self._hidden[users]
        for at in blocks(len(items), _CACHE_ENTRIES // max(len(users) * len(self._levels), 1)):
            expected[:, at] = self._expected(np.tensordot(hidden, self._weights[items[at]], (1, 2)))
        return expected

    def _expected(self, scores: np.ndarray) -> np.ndarray:
        logits = self._level_bias + scores.astype(float) @ self._terms.T
        return softmax(logits, axis=-1) @ self._levels


class ThresholdPredictor(PointPredictor):
    """The level whose position is the number of the user's thresholds that the score reaches.

    The score is ``item_bias + user_factors . item_factors``.
    """

    kind = "thresholds"

    def __init__(self, posterior: xr.Dataset) -> None:
        super().__init__(posterior)
        point, self._levels = self.point, posterior["level"].to_numpy()
        # The last rows serve an unknown id's -1.
        self._users = np.pad(point["user_factors"], ((0, 1), (0, 0)))
        self._items = np.pad(point["item_factors"], ((0, 1), (0, 0)))
        self._item_bias = np.append(point["item_bias"], 0)
        self._thresholds = np.vstack([point["user_thresholds"], point["thresholds"]])

    def mean(self, pairs: Pairs) -> np.ndarray:
        products = np.vecdot(self._users[pairs.users], self._items[pairs.items])
        return self._level(products + self._item_bias[pairs.items], pairs.users)

    def matrix(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        scores = self._users[users] @ self._items[items].T + self._item_bias[items]
        # Hundreds of items share a user's best level, and would otherwise be listed by id.
        order = _TIE_BREAK * np.ptp(self._levels) * (np.arctan(scores) / np.pi + 0.5)
        return self._level(scores, users[:, None]) + order

    def _level(self, scores: np.ndarray, users: np.ndarray) -> np.ndarray:
        return self._levels[sum(scores >= each[users] for each in self._thresholds.T)]
