"""What every model returns, however it was fitted."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import xarray as xr

from bayesmf.data import Ratings
from bayesmf.errors import DataError, FitWarning, warn
from bayesmf.fit import (
    compact,
    components,
    effects,
    estimates,
    lists,
    predictive,
    report,
    scoring,
    similarity,
    storage,
    updating,
)
from bayesmf.fit.fold_in import fold_in
from bayesmf.fit.newcomers import add_unrated
from bayesmf.fit.record import Record, Status
from bayesmf.fit.report import Diagnosis
from bayesmf.fit.top import Candidates
from bayesmf.model.blocks import SIDES
from bayesmf.model.likelihoods.own import Likelihood
from bayesmf.runtime import options


def announce(record: Record) -> Fit:
    """Return a fresh fit, with a warning if it did not end well."""
    if not record.ok:
        warn(f"{record.recipe}: {record.message}", FitWarning)
    return Fit(record)


class Fit:
    """A fitted model. It comes from a model's ``fit`` or ``sample``, or from `load`.

    Only your own ids go in and come out, and all results are in your rating units.
    """

    def __init__(self, _record: Record) -> None:
        self._record = _record

    @property
    def status(self) -> Status:
        """How the fit ended.

        ``"converged"``, ``"early_stopped"`` on validation ratings and ``"completed"`` are good.
        ``"max_iter"``, ``"collapsed"`` and ``"interrupted"`` came with a `FitWarning`. A fit that
        ended well can still predict badly, which `diagnose` reports.
        """
        return self._record.status

    @property
    def model(self) -> Any:
        """The model that was fitted, with its options. ``fit.model.fit(fit.ratings)`` refits it."""
        return self._record.recipe.make()

    @property
    def ratings(self) -> Ratings:
        """The training ratings, with any that were folded in."""
        if self._record.totals is not None:
            raise DataError("This fit's ratings were on a cluster, and it keeps only a sample.")
        train = self._record.whole("ratings").train
        return train if type(train) is Ratings else replace(train)  # joined once, for quick use

    @property
    def scale(self) -> tuple[float, float]:
        """The `Ratings.scale`. Predictions are clipped only at an end that is a true bound."""
        return self._record.train.scale

    @property
    def users(self) -> pd.Index:
        """The ids of the users that the fit knows: sorted, except that folded-in ones come last."""
        return self._record.train.users.copy(deep=True)

    @property
    def items(self) -> pd.Index:
        """The ids of the items that the fit knows: sorted, except that unrated ones come last."""
        return self._record.train.items.copy(deep=True)

    @property
    def history(self) -> pd.DataFrame:
        """A row for each iteration, or for each draw."""
        return self._record.history.copy()

    @cached_property
    def idata(self) -> xr.DataTree:
        """Every variable of the fit. A point estimate is one chain of one draw.

        For ArviZ's plots and ``az.loo``, use `to_arviz`: this tree has no predictive draws or
        log-likelihood, and its factors rotate from chain to chain. Its arrays are read-only views
        of the model's own; ``idata.copy(deep=True)`` can be edited.
        """
        return storage.to_tree(self._record)

    def to_arviz(
        self,
        *,
        prior: xr.DataTree | None = None,
        size: int | None = 5000,
        seed: int | None = 0,
        log_prior: bool = False,
        sizes_only: bool = False,
    ) -> xr.DataTree:
        """Return a small tree on which ArviZ's plots and statistics work without arguments.

        Unlike `idata`, its ``posterior`` has only the quantities of `summary`, which the ratings
        identify. It adds ``posterior_predictive`` ratings, rounded to the levels if
        there are any, and for a posterior the model's own ``log_likelihood``.

        Parameters
        ----------
        prior : xarray.DataTree, optional
            From the model's ``sample_prior``, given the same ratings. It adds ``prior`` and
            ``prior_predictive`` in the same form.
        size : int or None
            How many training ratings to use, chosen at random, or None for all. The coordinate
            ``obs`` holds their row numbers.
        seed : int or None
        log_prior : bool
            Whether to add a posterior's ``log_prior``, for ``az.psense_summary``. That needs
            every rating in ``log_likelihood``, so ``size`` then limits only the other groups.
        sizes_only : bool
            Whether to leave out ``mean_rating``, ``nu`` and the cut points, so that the rest
            can share the axis of ``az.plot_forest``.

        Returns
        -------
        xarray.DataTree

        Raises
        ------
        DataError
            If the result would not fit in memory.
        """
        found = predictive.to_arviz(self._record.whole("to_arviz"), prior, size, seed, log_prior)
        return predictive.only_sizes(self._record, found) if sizes_only else found

    def predict(
        self, pairs: Any, *, ci_prob: float | None = None, include_noise: bool = True
    ) -> pd.DataFrame:
        """Predict ratings.

        Parameters
        ----------
        pairs : DataFrame, Ratings or list of (user, item)
            A model with time or context reads those columns too. Where one is not given, it
            assumes an average occasion, and a `DataWarning` says so. A posterior of weighted
            ratings reads any ``weight`` for the noise, and otherwise takes the median one.
        ci_prob : float, optional
            The probability inside a posterior's equal-tailed interval; by default ArviZ's, 0.89.
            A point fit has no interval, and warns if given one.
        include_noise : bool
            Whether ``sd`` and the interval are for a new rating, or else for its expectation.

        Returns
        -------
        DataFrame
            ``user, item, mean, known_user, known_item``, in the order asked. A posterior adds
            ``sd, lower, upper``. An unknown user or item gets its prior's prediction.
        """
        return estimates.predict(self._record, pairs, ci_prob, include_noise)

    def draws(
        self, pairs: Any, *, include_noise: bool = True, seed: int | None = 0
    ) -> xr.DataArray:
        """Return a posterior's joint draws of some ratings, from which any question is answered.

        Parameters
        ----------
        pairs, include_noise
            As in `predict`. With the noise, ratings on levels are drawn on those.
        seed : int or None
            For the noise.

        Returns
        -------
        xarray.DataArray
            With the dims chain, draw and pair, and each pair's ``user`` and ``item``. So
            ``(fit.draws(pairs) < 2).mean(("chain", "draw"))`` is the chance of being under 2.

        Raises
        ------
        DataError
            If this is a point fit or a compact one, or if the draws would not fit in memory.
        """
        return predictive.draws(self._record.whole("draws"), pairs, include_noise, seed)

    def predict_proba(self, pairs: Any) -> pd.DataFrame:
        """Return the probability of each rating level.

        A level gets the share of the predictive distribution that is nearest to it. So under a
        likelihood for counts, the last column is the largest count seen, or more.

        Parameters
        ----------
        pairs : DataFrame, Ratings or list of (user, item)

        Returns
        -------
        DataFrame
            A column for each level, and a row for each pair, indexed by user and item.
        """
        return estimates.predict_proba(self._record, pairs)

    def score(self, test: Any, *, ci_prob: float | None = None) -> pd.Series:
        """Measure the error on held-out ratings. All count, those of unknown ids too.

        Parameters
        ----------
        test : Ratings or DataFrame
        ci_prob : float, optional
            As in `predict`.

        Returns
        -------
        Series
            ``rmse``, ``mae``, ``n``, and ``n_cold``, the number with an unknown user or item. A
            posterior adds ``coverage``, the share inside their intervals, and ``elpd``, the sum
            of their log probabilities (log densities, if ratings are continuous), by the rule of
            `compare`.

        Raises
        ------
        DataError
            If the fit is ordinal, and a test rating lies between its levels.

        Warns
        -----
        DataWarning
            If the fit was trained or validated on test pairs, or a rating is outside its scale.
        """
        return scoring.score(self._record, test, ci_prob)

    def score_ranking(
        self,
        test: Any,
        *,
        k: int = 10,
        threshold: float | None = None,
        among: Literal["unrated", "test"] = "unrated",
        candidates: Any = None,
        min_ratings: int = 0,
        discovery: float = 0,
        exclude: Any = None,
        repeats: bool = False,
        diversity: float = 0,
    ) -> pd.Series:
        """Measure how many of the items that users liked are in their top ``k``.

        Parameters
        ----------
        test : Ratings or DataFrame
            Of a table of pairs alone, every pair is a hit. Without ``repeats``, a training pair,
            such as a repeated purchase, is neither a hit nor a miss.
        k : int
        threshold : float, optional
            The lowest rating that counts as liked; by default that of a `Recommender`, which is
            4 stars of 1 to 5, or lower if under a fifth of the training ratings reach that.
        among : {"unrated", "test"}
            Rank every item that a user has no training rating for, or only their test items.
        candidates, exclude
            As in `recommend`. Test ratings that are not on offer are neither hits nor misses.
        min_ratings, discovery, repeats, diversity
            As in `recommend`. A liked item that these keep off a list is a miss.

        Returns
        -------
        Series
            ``precision``, ``recall`` and ``ndcg`` at ``k``, averaged over the ``n_users`` who
            liked at least one test item.
        """
        protocol = scoring.ListProtocol(
            k=k,
            threshold=threshold,
            among=among,
            candidates=candidates,
            min_ratings=min_ratings,
            discovery=discovery,
            exclude=exclude,
            repeats=repeats,
            diversity=diversity,
        )
        return scoring.score_lists(self._record, test, protocol)

    def recommend(
        self,
        users: Any = None,
        *,
        n: int = 10,
        candidates: Any = None,
        exclude: Any = None,
        repeats: bool = False,
        min_ratings: int = 0,
        discovery: float = 0,
        diversity: float = 0,
        rank_by: Literal["mean", "lower", "upper", "sd", "thompson"] = "mean",
        lowest: bool = False,
        ci_prob: float | None = None,
        include_noise: bool = True,
        seed: int | None = 0,
        client: Any = None,
    ) -> pd.DataFrame:
        """List each user's best items, leaving out those that they rated or that are withheld.

        A `Recommender` ranks by the chance that the user chooses an item and likes it. A rating
        model ranks by rating alone, which favours items that few would pick.

        Parameters
        ----------
        users : id or list of ids, optional
            By default, everyone. An unknown user gets the prior's list, and a flag. If no user is
            known, a `DataWarning` says so.
        n : int
            The length of a list. It is shorter when fewer items are left.
        candidates : list of ids, dict of lists, or table of pairs, optional
            The items to choose from, or each user's own, whose users are then the default. Unknown
            items are left out, with a warning.
        exclude : list of ids, dict of lists, or table of pairs, optional
            Items to keep off every list, or off some users'.
        repeats : bool
            Whether to list what a user already has too. From pairs that repeat, a `Recommender`
            learns how likely each is to be chosen again.
        min_ratings : int
            Leave out the items with fewer training ratings than this.
        discovery : float
            From 0 to 1, for a `Recommender`: how far to trade familiar items for those that suit
            this user more than they suit others. Scores are divided by popularity to this power.
        diversity : float
            From 0 to 1: how far to pass over items that are like one higher up the same list.
        rank_by : {"mean", "lower", "upper", "sd", "thompson"}
            The expected rating. For a posterior, also an end of the interval, which is cautious or
            hopeful; the sd, which finds what is least known; or one random draw for each user,
            which explores. Items are ranked before clipping to the scale, and ties go by id. A
            `Recommender` takes its chance of being liked at that value of the expected rating,
            or ranks by the sd alone.
        lowest : bool
            Whether the lowest come first.
        ci_prob, include_noise
            As in `predict`.
        seed : int or None
            For Thompson draws. None gives new ones at each call.
        client : dask.distributed.Client, optional
            Share the users out over this cluster. The lists are the same as without.

        Returns
        -------
        DataFrame
            ``user, rank, item, mean, known_user``. A posterior adds ``sd, lower, upper``. A
            `Recommender`, `baselines.Popular` and `baselines.EASE` add the ``score`` that they
            rank by, and have no ``mean`` if fitted to pairs alone.
        """
        rule = lists.Rule(
            discovery=discovery,
            diversity=diversity,
            repeats=repeats,
            rank_by=rank_by,
            lowest=lowest,
            ci_prob=ci_prob,
            include_noise=include_noise,
            seed=seed,
        )
        offered = Candidates(candidates, min_ratings, exclude)
        return lists.recommend(self._record, users, n, offered, rule, client)

    def similar_items(self, item: Any = None, *, n: int = 10) -> pd.DataFrame:
        """List the items that appeal to the same users as a given one.

        Parameters
        ----------
        item : id or list of ids, optional
            By default, every item.
        n : int

        Returns
        -------
        DataFrame
            ``item, rank, similar_item, similarity``. The similarity is the correlation, over
            users, of the two items' interactions, and is nearer zero the less is known of either.
            Rotating the factors does not change it. A fit that found no factors, or that has only
            a model of choices, compares who chose the items.
        """
        return similarity.similar(self._record, "item", item, n)

    def similar_users(self, user: Any = None, *, n: int = 10) -> pd.DataFrame:
        """List the users who like the same items as a given one. See `similar_items`.

        Parameters
        ----------
        user : id or list of ids, optional
            By default, every user.
        n : int

        Returns
        -------
        DataFrame
            ``user, rank, similar_user, similarity``.
        """
        return similarity.similar(self._record, "user", user, n)

    def recommend_users(
        self, item: Any = None, *, n: int = 10, candidates: Any = None, ci_prob: float | None = None
    ) -> pd.DataFrame:
        """List each item's best users by the rule of `recommend`, leaving out those who rated it.

        Parameters
        ----------
        item : id or list of ids, optional
            By default, every item.
        n : int
        candidates : list of ids, dict of lists, or table of pairs, optional
            The users to choose from, or each item's own. Unknown ones are left out, with a warning.
        ci_prob : float, optional
            As in `predict`.

        Returns
        -------
        DataFrame
            ``item, rank, user``, and then the ``score``, ``mean`` and interval of `recommend`.
        """
        rule, offered = lists.Rule(ci_prob=ci_prob), Candidates(candidates, side="user")
        return lists.recommend_users(self._record, item, n, offered, rule)

    def explain(
        self,
        user: Any,
        item: Any,
        *,
        by: Literal["term", "rating"] = "term",
        n: int | None = None,
        context: Mapping[str, Any] | None = None,
    ) -> pd.DataFrame:
        """Show what one prediction is made of, in rating units.

        Parameters
        ----------
        user, item : id
            Both must be known.
        by : {"term", "rating"}
            The model's terms, or the user's own ratings.
        n : int, optional
            With ``by="rating"``, how many of the user's ratings to list: 10 by default.
        context : dict, optional
            The ``"time"`` and any other columns that the model reads, as in `predict`.

        Returns
        -------
        DataFrame
            By term, ``term, contribution``, which adds up to the ``mean`` of `predict`. The terms
            are ``average``, ``user``, ``item`` and, where they apply, ``interaction``,
            ``occasion`` and ``limits``.

            By rating, ``item, rating, influence``, the largest influence first: how much higher
            the prediction is than if that rating were withheld. A model of choices adds, and
            sorts by, ``lift``: how much higher the item's chance is than without that pair.
        """
        return effects.explain(self._record.whole("explain"), user, item, by, n, context)

    def effects(
        self, side: Literal["user", "item"], ids: Any = None, *, ci_prob: float | None = None
    ) -> pd.DataFrame:
        """Return how far each user's or item's ratings are above the average, all else equal.

        An item's effect is how much higher an average rater would rate it than an average item.
        Unlike its mean rating, it allows for who rated it, and for how few they were.

        Parameters
        ----------
        side : {"user", "item"}
        ids : id or list of ids, optional
            By default, all.
        ci_prob : float, optional
            As in `predict`.

        Returns
        -------
        DataFrame
            ``mean`` and ``n_ratings``, indexed by id. A posterior adds ``sd, lower, upper``.
        """
        return effects.table(self._record.whole("effects"), side, ids, ci_prob)

    def effect_draws(
        self, side: Literal["user", "item"], ids: Any = None, *, titles: Any = None
    ) -> xr.DataTree:
        """Return the draws of `effects`, as a tree that ``az.plot_forest`` takes.

        Parameters
        ----------
        side, ids
            As in `effects`.
        titles : Series or dict, optional
            Text to plot in place of the ids, looked up by id. An id with no title stays, and a
            title that two ids share gets the id added.

        Returns
        -------
        xarray.DataTree
            Its ``posterior`` has the variable ``effect``, with the ids in the order asked.

        Raises
        ------
        DataError
            If this is a point fit, which has no draws.
        """
        return effects.draws_tree(self._record.whole("effect_draws"), side, ids, titles)

    def components(self, *, ci_prob: float | None = None) -> pd.DataFrame:
        """Return how much of the ratings' variance each principal factor explains.

        Parameters
        ----------
        ci_prob : float, optional
            As in `predict`.

        Returns
        -------
        DataFrame
            A row for each factor, the largest first. ``share`` is of the variance of an item's
            ratings from user to user, noise included. A posterior adds ``lower`` and ``upper``.
            ``supported`` says whether noise could not have made it, so its sum is their number.
        """
        return components.shares(self._record.whole("components"), ci_prob)

    def loadings(
        self, side: Literal["user", "item"] = "item", *, factors: int | None = None
    ) -> xr.DataArray:
        """Return the leading factors, rotated by varimax to be readable, and aligned across draws.

        Parameters
        ----------
        side : {"item", "user"}
            An item's loading is what one sd of the factor adds to its rating, or to its own sds if
            it has its own units. A user's is their score on the same factor, in sds.
        factors : int, optional
            How many to rotate. By default, those that `components` finds supported.

        Returns
        -------
        xarray.DataArray
            With the dims chain, draw, ``side`` and factor, for ArviZ or `plots.loadings`. A point
            fit has one draw. The coordinate ``share`` is each rotated factor's of the variance.

        Raises
        ------
        DataError
            If the fit has fewer factors than are asked for, or by default none that is supported.
        """
        return components.loadings(self._record.whole("loadings"), side, factors)

    def factors(self, side: Literal["user", "item"]) -> pd.DataFrame:
        """Return a vector for each user or item, such as a vector index takes.

        A user's times an item's is the expected rating before clipping, biases included. With a
        logistic link, or an ordinal, censored or lognormal likelihood, it is the latent score,
        with which the expected rating rises. For a posterior the vectors approximate the mean
        over its draws.

        Parameters
        ----------
        side : {"user", "item"}

        Returns
        -------
        DataFrame
            Indexed by id. Its ``attrs["rmse"]`` is how far the products are from the scores, on a
            sample of pairs.
        """
        options.choice("side", side, SIDES)
        return self._vectors[side].copy()

    @cached_property
    def _vectors(self) -> dict[str, pd.DataFrame]:
        return similarity.vectors(self._record)

    def fold_in(
        self,
        ratings: Any = None,
        *,
        withheld: Any = None,
        user_features: Any = None,
        item_features: Any = None,
        new_items: bool = False,
        seed: int | None = 0,
    ) -> Fit:
        """Return a new fit that also knows these ratings, users or items, without a refit.

        Each user in them is solved for again from all of their ratings, old and new, with the
        items held fixed: at the optimum for a point fit, and once a draw for a posterior.

        Parameters
        ----------
        ratings : Ratings, DataFrame or list of (user, item, rating), optional
            By new or known users. A new rating of a pair replaces the old one. A fit to pairs
            alone takes pairs, which add to the old ones. A compact fit takes new users' ratings.
        withheld : DataFrame or list of (user, item), optional
            Pairs known to be rated. `Recommender`, `ConstrainedPMF` and `HierarchicalPMF` learn
            from these alone.
        user_features, item_features : DataFrame, optional
            New users or items, indexed by id, with the columns that the model was trained on, or
            with none. They need no ratings, and are added before any that are given. The features
            of an id that has ratings replace its old ones, and `update` learns from them.
        new_items : bool
            Whether items that the model was not trained on join it, and learn as users do from
            these ratings and any folded in before. Otherwise pairs with an unknown item are left
            out.
        seed : int or None
            For a posterior's draws.

        Returns
        -------
        Fit
            Its bounds and its rating levels are those of this one.

        Raises
        ------
        DataError
            If a rating is out of bounds, or is not one of an ordinal model's levels.

        Warns
        -----
        DataWarning
            If pairs are left out because the model does not know their items.
        FitWarning
            If the priors keep a new item far from its ratings. `update` cures that.
        """
        options.choice("new_items", new_items, (True, False))
        given = ratings, withheld, user_features, item_features
        if not new_items and all(x is None for x in given):
            raise DataError("Give ratings to fold in, or withheld pairs, or new ids' features.")
        if new_items or item_features is not None:
            self._record.whole("Folding in items")
        record, rng = compact.opened(updating.without_state(self._record)), options.generator(seed)
        for side, table in (("user", user_features), ("item", item_features)):
            if table is not None:
                record = add_unrated(record, side, table, rng)
        if isinstance(ratings, list | tuple | pd.DataFrame) and not len(ratings):
            ratings = None
        if new_items or ratings is not None or withheld is not None:
            record = fold_in(record, ratings, withheld, new_items, rng)
        return Fit(compact.closed(self._record, record))

    def update(self, ratings: Any = None, *, withheld: Any = None, **options: Any) -> Fit:
        """Return the model fitted again to its ratings and these, starting from this fit.

        Unlike in `fold_in`, every user, item and prior learns, and a factor that was switched off
        can come back. Models other than the PMF ones and `Recommender` start afresh.

        Parameters
        ----------
        ratings, withheld
            As in `fold_in`. Users and items may be new, and a new rating replaces an old one.
        **options
            For the model's ``fit`` or ``sample``, such as ``seed``. Those of the first fit are not
            remembered. A point fit's ``tol`` is by default from 0.05 down to 0.01, as more is new.
            A posterior goes on from its last draw: by default for 10 to 150
            sweeps of warm-up, as more is new, and then one for each draw that a chain had.

        Returns
        -------
        Fit

        Raises
        ------
        DataError
            If a rating is out of bounds, or the fit is a blend, is sharded or is from a trace.
        """
        return Fit(updating.update(self._record.whole("update"), ratings, withheld, options))

    def resume(
        self,
        draws: int = 0,
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        progress: bool | None = None,
    ) -> Fit:
        """Return the posterior with its Gibbs chains run further, also after `load`.

        There is no new warm-up, and the draws are those of a run that had never stopped.

        Parameters
        ----------
        draws : int
            How many iterations to add to each chain's planned ones, thinned as those are. With 0,
            an interrupted run is finished as planned.
        checkpoint, progress
            As in the model's ``sample``.

        Returns
        -------
        Fit

        Raises
        ------
        DataError
            If the fit is not from the Gibbs sampler, or is the result of `fold_in`.
        """
        return updating.resume(self._record.whole("resume"), draws, checkpoint, progress)

    def without(self, *, users: Any = None, items: Any = None, **options: Any) -> Fit:
        """Return the model fitted afresh to what is left without some users or items.

        Nothing in the result has learned from them, so other predictions move a little. It takes
        as long as a first fit. Ids, labels and ends of the scale that only they brought go too.

        Parameters
        ----------
        users, items : id or list of ids, optional
        **options
            For the model's ``fit`` or ``sample``, such as ``seed`` or ``validation``. Those of the
            first fit are not remembered, except for a posterior's sampler, chains and draws.

        Returns
        -------
        Fit

        Raises
        ------
        DataError
            If an id is unknown, if no rating would be left, or if the fit is a blend, is sharded
            or is from a trace.
        """
        return Fit(updating.without(self._record.whole("without"), users, items, options))

    def compact(self) -> Fit:
        """Return a small form of the fit, for serving.

        It predicts, recommends, finds similar rows, folds in new users and is scored. A posterior
        keeps the mean and the variance of every score in place of the draws, and so its intervals.
        It cannot be updated or explain, so keep this fit too. It still holds the ids and who rated
        what, though not the ratings themselves. `baselines.EASE` keeps whether each was liked.

        Returns
        -------
        Fit
            For a posterior, its repr says how near its predictions are to this fit's.

        Warns
        -----
        FitWarning
            If its means or sds typically differ by over a tenth of the predictive sd.
        """
        return self if self._record.is_compact else Fit(compact.compacted(self._record))

    def to_dense(self) -> xr.DataArray:
        """Return the predicted rating of every item by every user, with dims user and item.

        Raises
        ------
        DataError
            If the matrix would not fit in memory.
        """
        return estimates.to_dense(self._record)

    def summary(self) -> pd.DataFrame:
        """Return a short table of what the ratings identify, in their units.

        Returns
        -------
        DataFrame
            Its rows are ``mean_rating``; ``user_sd``, ``item_sd`` and ``interaction_sd``, the sizes
            of those effects; ``sigma``, that of the noise; and any features, effects, parameters of
            the likelihood and variables of your own. A posterior has ArviZ's columns.
        """
        return report.summary(self._record.whole("summary"))

    def diagnose(self) -> Diagnosis:
        """Check the fit: that it converged or, for a posterior, that its chains agree.

        A fit that was found to predict worse than `baselines.Biases` fails too.

        Returns
        -------
        Diagnosis
            Its ``ok`` says whether all is well, and its repr says what was found.
        """
        return report.diagnose(self._record)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit, training ratings included, to one NetCDF file for `load`.

        An earlier file at ``path`` is replaced only once the new one is whole. Of ratings from
        `Ratings.from_dask`, only a sample is written.

        Raises
        ------
        DataError
            If ``path`` holds anything but a model.
        """
        storage.write(self.idata, self._record, Path(path))

    def __repr__(self) -> str:
        return report.describe(self._record)

    def _repr_html_(self) -> str:
        return report.html(self._record)


def load(path: str | os.PathLike[str], *, likelihood: Likelihood | None = None) -> Fit:
    """Open a model that `Fit.save` wrote. No code in the file is run.

    Parameters
    ----------
    path : path
    likelihood : Likelihood, optional
        Your own, if the model has one, since a file holds no code.

    Raises
    ------
    DataError
        If the file is damaged, is not a bayesmf model, or comes from a newer release. Also if
        ``likelihood`` is not the model's.
    """
    return Fit(storage.read(Path(path), likelihood))
