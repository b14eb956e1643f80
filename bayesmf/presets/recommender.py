"""The model for lists."""

import os
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import numpy as np

from bayesmf.choice.learning import Learned, fit_choices
from bayesmf.data import Ratings, ShardedRatings
from bayesmf.data.feedback import (
    has_values,
    liking_threshold,
    refuse_threshold,
    training_feedback,
    training_or_sharded,
)
from bayesmf.errors import DataError, DataWarning, warn
from bayesmf.fit.fit import Fit
from bayesmf.fit.newcomers import with_catalogues
from bayesmf.fit.predictors import NoRatings
from bayesmf.fit.record import Recipe, Record
from bayesmf.fit.updating import warm
from bayesmf.inference.plan import Checkpoint
from bayesmf.runtime import options
from bayesmf.runtime.brief import Brief

MOST_PAIRS = 10_000_000
"""Of sharded ratings, the model of choices learns from random users with about this many pairs."""


@dataclass(frozen=True, kw_only=True)
class Recommender(Brief):
    """Lists the items that a user is likely both to choose and to like.

    It ranks by ``P(the user chooses the item next) * P(rating >= threshold | chosen)``. The first
    factor is a multinomial logit on how the item goes with the user's history, weighed on
    validation slices of the training pairs. The second comes from a rating model, which also
    makes the fit's predictions.

    It learns from withheld pairs, times, and features of users and items. Given pairs alone, such
    as clicks or purchases, it ranks by the first factor and has no ratings to predict.

    Parameters
    ----------
    rating_model : model, optional
        Any model of ratings; by default ``HierarchicalPMF(likelihood="auto")``.
    threshold : float, optional
        The lowest rating that counts as liked. By default it is three quarters of the way up the
        scale, or lower if fewer than a fifth of the ratings reach that.

    Examples
    --------
    >>> import bayesmf as bmf
    >>> clicks = bmf.datasets.simulate().to_frame()[["user", "item"]]
    >>> list(bmf.Recommender().fit(clicks).recommend(7))
    ['user', 'rank', 'item', 'score', 'known_user']
    """

    rating_model: Any = None
    threshold: float | None = None

    def __post_init__(self) -> None:
        model = self.rating_model
        if model is not None and (
            isinstance(model, type | Recommender) or not hasattr(model, "fit")
        ):
            raise DataError(
                "rating_model must be a model of ratings that is not yet fitted, such as "
                "bmf.AdaptivePMF()."
            )
        if self.threshold is not None:
            options.number("threshold", self.threshold, -np.inf)

    def fit(
        self,
        train: Any,
        *,
        seed: int | None = 0,
        validation: Any = None,
        progress: bool | None = None,
        **rating_options: Any,
    ) -> Fit:
        """Fit the model of choices, and a point estimate of the rating model.

        Parameters
        ----------
        train : Ratings or DataFrame
            A table with only a user, an item and perhaps a time, such as from `read_pairs`, is
            pairs alone, as from `Ratings.from_pairs`. Of ratings from `Ratings.from_dask`, the
            model of choices sees random users with up to 10 million pairs.
        seed : int or None
            The same seed gives the same fit.
        validation, progress, **rating_options
            For the rating model's ``fit``.

        Returns
        -------
        Fit
        """
        if validation is not None:
            rating_options["validation"] = validation
        return self._warm("fit", None, train, seed=seed, progress=progress, **rating_options)

    def _of_pairs(self, train: Ratings, seed: int | None, rating_options: dict[str, Any]) -> Fit:
        given = [name for name in rating_options if name != "progress"]
        refuse_threshold(self.threshold)
        if unused := [*given, *["rating_model"] * (self.rating_model is not None)]:
            raise DataError(
                f"Pairs alone have no rating model, so {unused[0]} has no use.",
                "Leave out the rating model and its options, such as the rank.",
            )
        if train.context:
            warn("A Recommender of pairs alone learns nothing from context.", DataWarning)
        learned = fit_choices(train, None, rng := options.generator(seed))
        record = Record(
            predictor=NoRatings(),
            choices=learned.choices,
            train=train,
            recipe=Recipe.of(self),
            method="multinomial logit",
            status="completed",
            message=f"it has no ratings to predict. {_remark(learned)}",
            error_sd=np.nan,
            levels=np.ones(1),
            history=learned.history,
        )
        return Fit(with_catalogues(record, rng))

    def sample(
        self,
        train: Any,
        *,
        seed: int | None = 0,
        draws: int | None = None,
        tune: int | None = None,
        chains: int = 2,
        thin: int | None = None,
        sampler: Literal["gibbs", "nuts"] = "gibbs",
        hyperparameters: Literal["tuned", "sampled"] | None = None,
        progress: bool | None = None,
        client: Any = None,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> Fit:
        """Fit the model of choices, and sample the rating model's posterior.

        Parameters
        ----------
        train : Ratings or DataFrame
        seed, draws, tune, chains, thin, sampler, hyperparameters, progress, client, checkpoint
            As in `HierarchicalPMF.sample`.

        Returns
        -------
        Fit
            Its ratings have intervals. Its chances of being chosen are point estimates.
        """
        plan = {"draws": draws, "tune": tune, "chains": chains, "thin": thin, "sampler": sampler}
        how = {"progress": progress, "client": client, "checkpoint": checkpoint}
        return self._warm(
            "sample", None, train, seed=seed, hyperparameters=hyperparameters, **plan, **how
        )

    @property
    def _of_ratings(self) -> Any:
        # Here, so that pairs alone do not wait for PyMC to load.
        from bayesmf.presets.pmf import HierarchicalPMF

        return self.rating_model or HierarchicalPMF(likelihood="auto")

    def _log_prior(self, record: Record) -> Any:
        return self._of_ratings._log_prior(record)

    def _resume(self, record: Record, draws: int, checkpoint: Any, progress: bool | None) -> Fit:
        def joined(longer: Record) -> Record:
            message = f"{longer.message} {record.message.rpartition('. ')[2]}"  # the `_remark`
            return replace(longer, choices=record.choices, recipe=record.recipe, message=message)

        file = Checkpoint.at(checkpoint, joined)
        return Fit(joined(self._of_ratings._resume(record, draws, file, progress)._record))

    def _warm(
        self, method: str, last: Any, train: Any, seed: int | None = 0, **rating_options: Any
    ) -> Fit:
        """Call `fit` or `sample`, with the rating model starting from any ``last`` values."""
        if not has_values(train := _checked(train)):
            if method == "sample":
                raise DataError(
                    "Pairs alone have no ratings, and so no posterior. Fit them instead."
                )
            return self._of_pairs(train, seed, rating_options)
        if not hasattr(self._of_ratings, method):
            raise DataError(f"{self.rating_model!r} has no posterior to sample. Fit it instead.")
        threshold, model = liking_threshold(train._local, self.threshold), self._of_ratings
        learned = cache(lambda: _choices(train, threshold, options.generator(seed)))

        def joined(record: Record) -> Record:
            message = f"{record.message} {_remark(learned())}"
            # The rating model is written as it was fitted, with anything that it chose.
            own = Recipe.of(self)
            recipe = replace(own, options={**own.options, "rating_model": record.recipe})
            automatic = record.automatic and record.automatic._replace(recipe=own)
            return replace(
                record,
                choices=learned().choices,
                recipe=recipe,
                automatic=automatic,
                message=message,
            )

        if file := Checkpoint.at(rating_options.pop("checkpoint", None), joined):
            rating_options["checkpoint"] = file
        fit = warm(model, method, last, train, seed=seed, **rating_options)
        return Fit(joined(fit._record))


def _checked(train: Any) -> Ratings:
    return (training_or_sharded if isinstance(train, ShardedRatings) else training_feedback)(train)


def _choices(train: Ratings, threshold: float, rng: np.random.Generator) -> Learned:
    if not isinstance(train, ShardedRatings):
        return fit_choices(train, threshold, rng)
    some = train.of_some_users(MOST_PAIRS, rng)
    share = len(some.users) / len(train.users)
    return fit_choices(some, threshold, rng)._replace(share=share)


def _remark(learned: Learned) -> str:
    if not learned.hidden:
        return "Too few users have several pairs to tune the model of choices, so it has defaults."
    some = f"learned from {learned.share:.1%} of the users, and " if learned.share < 1 else ""
    return f"The model of choices was {some}tuned on {learned.hidden:,} validation pairs."
