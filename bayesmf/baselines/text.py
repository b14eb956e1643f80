"""ConvMF and MFMSR: factorization whose items' prior means are read from their descriptions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from bayesmf.baselines.network import Capsules, Convolutional, Encoder, Network, number_words
from bayesmf.data import Ratings, features, ids
from bayesmf.data.features import words
from bayesmf.data.feedback import training_ratings
from bayesmf.data.pairs import Pairs
from bayesmf.errors import DataError, DataWarning, FitError, warn
from bayesmf.fit.factors import FactorPredictor
from bayesmf.fit.fit import Fit
from bayesmf.inference.training import Iterate, Trainer, factor_predictor, stop_early
from bayesmf.kernels import rows as row_kernels
from bayesmf.kernels.products import sampled_dot
from bayesmf.kernels.simd import aligned_zeros
from bayesmf.model.blocks import SIDES, Side
from bayesmf.model.likelihoods.location_scale import Link
from bayesmf.model.parts import State
from bayesmf.model.priors.base import NewRowPrior
from bayesmf.runtime import memory, options
from bayesmf.runtime.brief import Brief
from bayesmf.runtime.threads import in_parallel

BIAS_PENALTY = 3.0
COUNT_POWER = 0.5
SWEEPS = 2
"""Of the rows for each epoch of the network, which costs far more."""

_START_SD = 0.1


@dataclass(frozen=True, kw_only=True)
class _TextModel(Brief):
    text: str | None = None
    rank: int = 50
    penalty: float = 1.3

    _encoder: ClassVar[Encoder]

    def __post_init__(self) -> None:
        if self.text is not None and not isinstance(self.text, str):
            raise DataError(f"text must be the name of one item feature, not {self.text!r}.")
        options.whole("rank", self.rank, high=options.MAX_RANK)
        options.number("penalty", self.penalty, 0, 10**12, ends=False)

    def fit(
        self,
        train: Any,
        *,
        seed: int | None = 0,
        validation: Any = None,
        progress: bool | None = None,
        max_iter: int = 20,
        patience: int | None = 3,
    ) -> Fit:
        """Alternate between the rows and the network. Ctrl-C returns the fit so far.

        Parameters
        ----------
        train : Ratings
            With the descriptions among their item features, from `Ratings.with_features`.
        seed, validation, progress, patience
            As in `RBM.fit`.
        max_iter : int
            The most iterations. Each but the first starts with an epoch of the network.

        Returns
        -------
        Fit
            It knows every item of the feature table. The network is not kept, so an item that is
            folded in later gets the mean row, whatever its text.

        Warns
        -----
        DataWarning
            If the rated items' descriptions have no word to learn from.
        """
        train, texts = with_descriptions(training_ratings(train), self.text)
        rng, name = options.generator(seed), type(self).__name__
        size = 8 * 12 * (len(train.users) + len(train.items)) * self.rank
        memory.room_for(size, f"A fit of rank {self.rank}", "Lower the rank.")
        documents, vocabulary = number_words(texts, train._counts["item"] > 0)
        if vocabulary == 1:
            warn(
                f"{name} learns nothing from these descriptions: no word is in at least two of "
                "the rated items' and at most half of them. Is this the right column?",
                DataWarning,
            )

        def algorithm(ratings: Ratings) -> Factorization:
            network = Network(self._encoder, documents, vocabulary, self.rank + 1, rng)
            return Factorization(self, network, rng, ratings)

        trainer = Trainer(self, train, validation, rng, progress, tunes=True)
        method = "alternating least squares and RMSprop"
        return stop_early(trainer, algorithm, method, max_iter, patience)


@dataclass(frozen=True, kw_only=True)
class ConvMF(_TextModel):
    """Convolutional matrix factorization (Kim and others, RecSys 2016).

    PMF in which an item's prior mean is a network of its description. It predicts
    ``mean + sd * (b_i + c_j + u_i . v_j)``, and minimises, for standardised ratings ``z``::

        sum_ij (z_ij - b_i - c_j - u_i . v_j)^2
            + sum_i (penalty * sqrt(n_i) |u_i|^2 + 3 b_i^2)
            + sum_j (penalty * sqrt(n_j) |v_j - f(text_j)|^2 + 3 (c_j - g(text_j))^2)

    ``n`` counts ratings. ``f`` and ``g`` are the outputs of one network: word vectors of 200,
    100 filters each over 3, 4 and 5 words, max-pooling, and a hidden layer of 200 with a dropout
    of 0.2. An unknown user's row is zero. An unknown item's is the mean row, weighted by ``n``.
    An item that is only in the feature table adds to that how far its outputs lie from the rated
    items' average, and so is predicted from its text.

    Unlike the original, it has biases, weights each row's penalty, and has a linear last layer.
    Word vectors start at random.

    Parameters
    ----------
    text : str, optional
        The item feature that holds the descriptions, as lists of words or as plain text. It can
        be left out if only one column holds lists. Other features are not used.
    rank : int
    penalty : float
        On the factors' distance from their prior means.

    Examples
    --------
    >>> import bayesmf as bmf
    >>> train = bmf.datasets.simulate(users=60, items=30, ratings=900)
    >>> films = {"item": range(31), "plot": [f"Part {j % 3} of saga {j % 5}" for j in range(31)]}
    >>> fit = bmf.baselines.ConvMF(rank=3).fit(train.with_features(items=films), max_iter=2)
    >>> fit.predict([(0, 30)])["known_item"].item()
    True
    """

    _encoder: ClassVar[Encoder] = Convolutional()


@dataclass(frozen=True, kw_only=True)
class MFMSR(_TextModel):
    """`ConvMF` with a capsule network (after Ren and others, Acta Electronica Sinica, 2019).

    The prediction rule and the objective are those of `ConvMF`. The encoder is a reconstruction
    from the paper's abstract. At each position, 100 filters over 3 words make a primary capsule.
    Three rounds of routing by agreement pool those into 8 capsules of 16, in place of max-pooling.

    Parameters
    ----------
    text, rank, penalty
        As in `ConvMF`.
    """

    _encoder: ClassVar[Encoder] = Capsules()


def with_descriptions(train: Ratings, column: str | None) -> tuple[Ratings, list[list[str]]]:
    """Return the ratings with every item of their feature table, and each item's words."""
    table = train.item_features
    if table is None:
        raise DataError(
            "This model reads the items' descriptions, and the ratings have no item features. "
            "Add them with with_features(items=...), or with --item-features and --text."
        )
    kinds = {str(name): features.kind(table[name]) for name in table}
    lists = [name for name, kind in kinds.items() if kind == "tags"]
    usable = [name for name, kind in kinds.items() if kind in ("tags", "category")]
    if not usable:
        raise DataError("No item feature holds text. Add a column of descriptions.")
    if column is None and len(likely := lists or usable) == 1:
        (column,) = likely
    if column not in usable:
        cause = f"No item feature named {column!r} holds text."
        if column is None:
            cause = "Several item features could be the descriptions."
        raise DataError(cause, f"Set the model's text to one of {', '.join(map(repr, usable))}.")
    items = ids.extend(train.items, table.index)
    cells = features.rows_for(table[[column]], items)[column]
    texts = [x if isinstance(x, list) else [] for x in (cells if column in lists else words(cells))]
    if not any(texts[at] for at in train._counts["item"].nonzero()[0]):
        raise DataError(
            f"No rated item has any text in the feature {column!r}. "
            "Are the features' ids written another way?"
        )
    return replace(train, items=items), texts


class Factorization:
    """Rows of ``rank`` factors and a bias, which predict ratings that are standardised."""

    def __init__(
        self, model: _TextModel, network: Network, rng: np.random.Generator, train: Ratings
    ) -> None:
        self.model, self.network, self.rng, self.train = model, network, rng, train
        self.rank, self.penalty = model.rank, model.penalty
        self.link = Link(low=float(train.values.mean()), span=float(train.values.std()))
        self._targets = self.link.to_unit(train.values).astype(np.float32)
        self._sides = {name: Side(name, train) for name in SIDES}

    def iterates(self) -> Iterator[Iterate[State]]:
        """Yield the ``"user"`` and ``"item"`` rows, and the items' prior ``"means"``."""
        rated = self._sides["item"].counts > 0
        importance = self.penalties("item") * rated[:, None]
        means = np.zeros_like(importance)
        items = self.rng.normal(0, _START_SD, means.shape) * rated[:, None]
        while True:
            for _ in range(SWEEPS):
                users = self.solve("user", items, 0.0)
                items = self.solve("item", users, means)
            state = {"user": users, "item": items, "means": means}
            yield Iterate(state, self.measure(state))
            self.network.train(items, importance / importance.mean())
            means = self.network.outputs()

    def penalties(self, side: str) -> np.ndarray:
        """Return the penalty on each entry's distance from its prior mean."""
        scale = self.penalty * np.maximum(self._sides[side].counts, 1) ** COUNT_POWER
        return np.column_stack([*[scale] * self.rank, np.full(len(scale), BIAS_PENALTY)])

    def solve(self, name: str, opposite: np.ndarray, means: np.ndarray | float) -> np.ndarray:
        """Return a side's best rows: draws from their conditional distributions, without noise."""
        side, penalties, none = self._sides[name], self.penalties(name), np.empty(0, np.float32)
        design = aligned_zeros(len(opposite), self.rank + 2, none)
        design[:, : self.rank], design[:, self.rank] = opposite[:, :-1], 1
        own, other = np.ones(side.size, np.float32), np.ones(len(opposite), np.float32)
        shift = opposite[:, -1].astype(np.float32)
        targets = row_kernels.Targets(design, shift, own, other, self._targets, none, none)
        identity = np.diag(np.arange(design.shape[1]) < self.rank)
        shared, scale, bias = (
            np.ascontiguousarray(x, np.float32)
            for x in (identity[None], penalties[:, 0], penalties[:, -1])
        )
        mean, rows = np.zeros((2, *penalties.shape), np.float32)
        mean += means
        priors = row_kernels.RowPriors(shared, np.zeros(side.size, np.intp), scale, bias, mean)

        def solve(piece: slice) -> None:
            noise = np.zeros_like(rows[piece])
            row_kernels.draw_rows(piece.start, side.groups, targets, priors, rows, noise, 0.0)

        in_parallel(solve, side.groups.pieces(cost_of_a_row=60, cost_of_a_piece=200_000))
        return rows.astype(float)

    def measure(self, state: State) -> dict[str, float]:
        """Return a row of history."""
        users, items, pairs = state["user"], state["item"], self.train
        scores = sampled_dot(
            users[:, :-1].copy(), items[:, :-1].copy(), pairs.user_index, pairs.item_index
        )
        scores += users[pairs.user_index, -1] + items[pairs.item_index, -1]
        squares = np.sum((scores - self._targets) ** 2)
        penalty = np.sum(self.penalties("user") * users**2)
        penalty += np.sum(self.penalties("item") * (items - state["means"]) ** 2)
        if not np.isfinite(squares + penalty):
            name = type(self.model).__name__
            raise FitError(f"{name}'s factors stopped being finite. Raise penalty.")
        rmse = self.link.span * np.sqrt(squares / len(pairs))
        return {"objective": squares + penalty, "train_rmse": rmse}

    def means(self, state: State, pairs: Pairs) -> np.ndarray:
        return self.predictor(state, 1.0).mean(pairs)

    def predictor(self, state: State, error_sd: float) -> FactorPredictor:
        """Return the predictor of a fit whose RMSE on new ratings is ``error_sd``."""
        precision = (self.link.span / error_sd) ** 2  # the penalties are relative to the noise's
        counts = self._sides["item"].counts
        centres = {"user": np.zeros(self.rank + 1), "item": counts @ state["item"] / counts.sum()}
        # A new item's ratings come mostly if it proves popular, and popular items rate higher.
        new = centres["item"] + state["means"] - state["means"][counts > 0].mean(0)
        state = state | {"item": np.where(counts[:, None], state["item"], new)}
        point, new_rows = {"noise_precision": np.array(error_sd**-2)}, {}
        for side, centre in centres.items():
            point |= {f"{side}_factors": state[side][:, :-1], f"{side}_bias": state[side][:, -1]}
            new_rows[f"{side}_factors"] = NewRowPrior.gaussian(
                centre[:-1], precision * self.penalty * np.eye(self.rank), COUNT_POWER
            )
            new_rows[f"{side}_bias"] = NewRowPrior.gaussian(
                centre[-1:], precision * BIAS_PENALTY * np.eye(1)
            )
        return factor_predictor(self.train, point, new_rows, self.link)
