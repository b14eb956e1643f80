"""ConvMF and MFMSR, which differ only in their encoder."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from bayesmf.baselines.stopping import stop_early
from bayesmf.baselines.text import documents
from bayesmf.baselines.text.alternation import Factorization
from bayesmf.baselines.text.descriptions import described
from bayesmf.baselines.text.encoders import Capsules, Convolutional, Encoder
from bayesmf.baselines.text.network import Network
from bayesmf.data import Ratings
from bayesmf.data.feedback import training_ratings
from bayesmf.errors import DataError, DataWarning, FitError, warn
from bayesmf.fit.fit import Fit
from bayesmf.inference.iterations import Iterate
from bayesmf.inference.validation import Validation
from bayesmf.runtime import memory, options


@dataclass(frozen=True, kw_only=True)
class _TextModel:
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
        train, texts = described(training_ratings(train), self.text)
        rng, name = options.generator(seed), type(self).__name__
        size = 8 * 12 * (len(train.users) + len(train.items)) * self.rank
        memory.room_for(size, f"A fit of rank {self.rank}", "Lower the rank.")
        encoded, vocabulary = documents.encode(texts, train._counts["item"] > 0)
        if vocabulary == 1:
            warn(
                f"{name} learns nothing from these descriptions: no word is in at least two of "
                "the rated items' and at most half of them. Is this the right column?",
                DataWarning,
            )

        def iterates(ratings: Ratings, held_out: Validation | None) -> Iterator[Iterate[Any]]:
            problem = Factorization(ratings, self.rank, self.penalty)
            network = Network(self._encoder, encoded, vocabulary, self.rank + 1, rng)
            for state in problem.epochs(network, rng):
                row = problem.progress(state)
                if not np.isfinite(row["objective"]):
                    raise FitError(f"{name}'s factors stopped being finite. Raise penalty.")
                if held_out is not None:
                    row |= held_out.errors(problem.predictor(state, 1.0).mean(held_out.pairs))
                yield Iterate(partial(problem.predictor, state), row)

        stopped = stop_early(
            iterates,
            lambda with_noise: with_noise(1.0),
            train,
            validation,
            rng,
            label=name,
            max_iter=max_iter,
            patience=patience,
            progress=progress,
        )
        predictor = stopped.outcome.value(stopped.error_sd)
        return stopped.fit(predictor, train, self, "alternating least squares and RMSprop")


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
