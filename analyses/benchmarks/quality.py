"""How well the calls with no options predict, on any data.

With ``--validation``, a fifth of the training ratings stands in for the test ratings.
"""

import logging
from collections.abc import Iterator
from contextlib import redirect_stderr
from io import StringIO

import numpy as np
import pandas as pd
import splits
from contenders import myfm_implicit
from splits import Rows

import bayesmf as bmf
from bayesmf.evaluation import inside

SETS = ["u1", "1M", "MT", *splits.FIELD, *splits.SIMULATED]
POINTS = ["PMF", "ConstrainedPMF", "AdaptivePMF", "HierarchicalPMF", "WSNM"]
PRIORS = bmf.Priors(noise_sd=0.8, user_sd=0.4, item_sd=0.4, interaction_sd=0.45)


def ratings_of(name: str, validation: bool) -> tuple[bmf.Ratings, bmf.Ratings]:
    train, test = splits.ratings_of(name)
    return train.split(seed=1) if validation else (train, test)


def posteriors(*names: str, validation: bool = False) -> Rows:
    """myFM has implicit features on both sides, rank 10 and 200 sweeps."""
    for name in names or SETS:
        train, test = ratings_of(name, validation)
        biases = bmf.baselines.Biases().fit(train).score(test)["rmse"]
        with redirect_stderr(StringIO()):  # its progress bar
            means = myfm_implicit(train.to_frame(), test.to_frame(), sweeps=200, rank=10)()
        myfm = np.sqrt(np.mean((means.clip(*train.bounds) - test.values) ** 2))
        fit = bmf.HierarchicalPMF().sample(train, progress=False)
        errors, table = fit.predict(test)["mean"] - test.values, fit.diagnose().table
        rmse, sd = np.sqrt(np.mean(errors**2)), test.values.std()
        yield {
            "Set": name,
            "It chose": fit.model.likelihood + ", shared noise" * (fit.model.noise == "shared"),
            "RMSE": f"{rmse:#.4g}" if rmse > 1 else f"{rmse:.4f}",
            "Against `Biases`": f"{rmse / biases - 1:+.1%}",
            "Against myFM": f"{rmse / myfm - 1:+.1%}",
            "Mean error": f"{errors.mean() / sd:+.1%} ± {errors.sem() / sd:.1%}",
            "Inside 89%": f"{inside(fit._record, test, [0.89]).mean():.1%}",
            "Converged": "Yes" if fit.diagnose().ok else f"No: ESS {table['ess_bulk'].min():.0f}",
            "Sweeps": f"{fit.idata['sample_stats'].attrs['sweeps']:,}",
        }


def options(*names: str, validation: bool = False) -> Rows:
    """The default posterior beside a normal likelihood, and beside a higher rank."""
    cases = {
        "u1": [{}, {"likelihood": "normal"}, {"rank": 100}],
        "1M": [{}, {"likelihood": "normal"}],
        "1M 90/10": [{}, {"rank": 100}],
    }
    for name, given in ((x, y) for x in names or cases for y in cases[x]):
        train, test = ratings_of(name, validation)
        fit = bmf.HierarchicalPMF(**given).sample(train, progress=False)
        score = fit.score(test)
        yield {
            "Set": name,
            "Options": "".join(f"`{x}={y!r}`" for x, y in given.items()),
            "Factors kept": fit.model.rank,
            "RMSE": f"{score['rmse']:.4f}",
            "Log score a rating": f"{score['elpd'] / len(test):.4f}",
            "Converged": "Yes" if fit.diagnose().ok else "No",
        }
        del fit


def points(*names: str, validation: bool = False) -> Rows:
    """Percent above `Biases` and, in brackets, expected above true. A fit that warned is bold."""
    for name in names or SETS:
        train, test = ratings_of(name, validation)
        biases = bmf.baselines.Biases().fit(train).score(test)["rmse"]
        row = {"Set": name, "`Biases`": f"{biases:#.4g}"}
        for model in POINTS:
            fit = getattr(bmf, model)().fit(train, progress=False)
            rmse = fit.score(test)["rmse"]
            excess, expected = rmse / biases - 1, fit._record.error_sd / rmse - 1
            mark = "" if fit.diagnose().ok else "**"
            row[f"`{model}`"] = f"{mark}{100 * excess:+.1f}{mark} ({100 * expected:+.1f})"
        yield row


def from_prior(model: bmf.AdaptivePMF, pairs: bmf.Ratings, repeats: int) -> Iterator[pd.DataFrame]:
    prior, (low, high) = model.sample_prior(pairs, draws=repeats), pairs.scale
    for k, ratings in enumerate(prior["prior_predictive"]["rating"][0].to_numpy()):
        truth = low + (high - low) * score(
            {x: y[0, k].data for x, y in prior["prior"].items()}, pairs
        )
        yield pairs.to_frame().assign(rating=ratings, truth=truth)


def four_factors(_: bmf.AdaptivePMF, pairs: bmf.Ratings, repeats: int) -> Iterator[pd.DataFrame]:
    for rng in np.random.default_rng(0).spawn(repeats):
        values = {"offset": 3.0}
        for side, ids in (("user", pairs.users), ("item", pairs.items)):
            values[f"{side}_factors"] = rng.normal(0, 0.55, (len(ids), 4))
            values[f"{side}_bias"] = rng.normal(0, 0.4, len(ids))
        truth = score(values, pairs)
        yield pairs.to_frame().assign(rating=rng.normal(truth, 0.7), truth=truth)


def score(x: dict, pairs: bmf.Ratings) -> np.ndarray:
    users, items = pairs.user_index, pairs.item_index
    levels = x["offset"] + x["user_bias"][users] + x["item_bias"][items]
    return levels + np.vecdot(x["user_factors"][users], x["item_factors"][items])


def covered(model: bmf.AdaptivePMF, table: pd.DataFrame) -> float:
    test = table.sample(frac=0.2, random_state=0)
    train = bmf.Ratings.from_frame(table.drop(test.index)[["user", "item", "rating"]])
    fit = model.sample(train, progress=False)
    found = fit.predict(test[["user", "item"]], include_noise=False)
    truth = test["truth"].clip(*train.scale).to_numpy()  # as the intervals are
    return float(np.mean((found["lower"] <= truth) & (truth <= found["upper"])))


def intervals(*sizes: str) -> Rows:
    """How often 89% intervals hold the true expected rating of a held-out pair."""
    for size in map(int, sizes or (1000, 10_000, 100_000)):
        users, repeats = round(1.6 * size**0.6), round(250 / size**0.5)
        pairs = bmf.datasets.simulate(users=users, items=users // 2, ratings=size * 5 // 4)
        for kind in (bmf.AdaptivePMF, bmf.HierarchicalPMF):
            row = {"Ratings": f"{size:,}", "Data sets": repeats, "Model": f"`{kind.__name__}`"}
            for title, tables, model in (
                ("From its prior", from_prior, kind(priors=PRIORS, likelihood="normal")),
                ("Four factors", four_factors, kind()),
            ):
                each = [covered(model, x) for x in tables(model, pairs, repeats)]
                row[title] = f"{np.mean(each):.1%}"
            yield row


if __name__ == "__main__":
    logging.disable(logging.INFO)
    splits.main(__doc__, posteriors, options, points, intervals)
