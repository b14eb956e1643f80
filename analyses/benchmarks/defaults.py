"""Every model with no options, on any data: ``defaults.py posteriors|points|tables [SET...]``.

With ``--validation``, a fifth of the training ratings stands in for the test ratings. myFM has
implicit features on both sides, rank 10 and 200 sweeps.
"""

import argparse
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import splits
from contenders import myfm_implicit

import bayesmf as bmf
from bayesmf.evaluation import inside

SETS = ["u1", "1M", "MT", *splits.FIELD, *splits.SIMULATED]
POINTS = ["PMF", "ConstrainedPMF", "AdaptivePMF", "HierarchicalPMF", "WSNM"]


def ratings_of(name: str, args: argparse.Namespace) -> tuple[bmf.Ratings, bmf.Ratings]:
    train, test = splits.ratings_of(name)
    return train.split(seed=1) if args.validation else (train, test)


def timed(train: bmf.Ratings) -> tuple[bmf.Fit, float]:
    """It uses only the public API, which another version has too."""
    few = bmf.datasets.simulate(users=30, items=20, ratings=150)
    bmf.HierarchicalPMF().sample(few, tune=60, draws=8, progress=False).diagnose()  # compiles
    start = time.perf_counter()
    return bmf.HierarchicalPMF().sample(train, progress=False), time.perf_counter() - start


def posteriors(name: str, args: argparse.Namespace) -> dict[str, str]:
    train, test = ratings_of(name, args)
    biases = bmf.baselines.Biases().fit(train).score(test)["rmse"]
    means = myfm_implicit(train.to_frame(), test.to_frame(), sweeps=200, rank=10)()
    myfm = np.sqrt(np.mean((means.clip(*train.bounds) - test.values) ** 2))
    fit, seconds = timed(train)
    errors, table = fit.predict(test)["mean"] - test.values, fit.diagnose().table
    rmse, sd = np.sqrt(np.mean(errors**2)), test.values.std()
    row = {
        "It chose": fit.model.likelihood + ", shared noise" * (fit.model.noise == "shared"),
        "RMSE": f"{rmse:#.4g}" if rmse > 1 else f"{rmse:.4f}",
        "Against `Biases`": f"{rmse / biases - 1:+.1%}",
        "Against myFM": f"{rmse / myfm - 1:+.1%}",
        "Mean error": f"{errors.mean() / sd:+.1%} ± {errors.sem() / sd:.1%}",
        "Inside 89%": f"{inside(fit._record, test, [0.89]).mean():.1%}",
        "Converged": "Yes" if fit.diagnose().ok else f"No: ESS {table['ess_bulk'].min():.0f}",
        "Sweeps": f"{fit.idata['sample_stats'].attrs['sweeps']:,}",
        "Seconds": f"{seconds:.0f}",
    }
    if args.normal:
        normal = bmf.HierarchicalPMF(likelihood="normal").sample(train, draws=250, progress=False)
        gain = (fit.score(test)["elpd"] - normal.score(test)["elpd"]) / len(test)
        row["Log score above the normal's"] = f"{gain:+.4f}"
    if args.beside:
        code = f"import defaults as x; print(x.timed(x.splits.ratings_of({name!r})[0])[1])"
        paths = {"PYTHONPATH": os.pathsep.join([args.beside, str(Path(__file__).parent)])}
        command = [sys.executable, "-P", "-c", code]
        other = float(subprocess.check_output(command, env=os.environ | paths))
        row["Times as fast"] = f"{other / seconds:.1f}"
    return row


def points(name: str, args: argparse.Namespace) -> dict[str, str]:
    """A fit that warned is bold. In brackets is how far its expected RMSE was above its own."""
    train, test = ratings_of(name, args)
    biases = bmf.baselines.Biases().fit(train).score(test)["rmse"]
    row = {"`Biases`": f"{biases:#.4g}"}
    for model in POINTS:
        fit = getattr(bmf, model)().fit(train, progress=False)
        rmse = fit.score(test)["rmse"]
        excess, expected = rmse / biases - 1, fit._record.error_sd / rmse - 1
        mark = "" if fit.diagnose().ok else "**"
        row[f"`{model}`"] = f"{mark}{100 * excess:+.1f}{mark} ({100 * expected:+.1f})"
    return row


def tables(name: str, args: argparse.Namespace) -> dict[str, str]:
    seen, whole = splits.table_of(name, args.validation)
    ratings = bmf.Ratings.from_dense(seen)
    filled = {
        "Column means": seen.fillna(seen.mean()),
        "`IterativeImputer`": splits.iterative_imputer(seen),
        **{f"`{x}`": getattr(bmf, x)().fit(ratings, progress=False).to_dense() for x in POINTS},
        "The posterior": bmf.HierarchicalPMF().sample(ratings, progress=False).to_dense(),
        "`Imputer`": bmf.Imputer(progress=False).fit_transform(seen),
    }
    return {how: f"{splits.table_error(x, seen, whole):.3f}" for how, x in filled.items()}


def main() -> None:
    parts = {x.__name__: x for x in (posteriors, points, tables)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("sets", nargs="*")
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--normal", action="store_true", help="compare with the normal likelihood")
    parser.add_argument("--beside", metavar="FOLDER", help="a checkout of another version to time")
    args = parser.parse_intermixed_args()
    os.environ["TQDM_DISABLE"] = "1"  # myFM's bar
    warnings.simplefilter("ignore")
    for k, name in enumerate(args.sets or (splits.TABLES if args.part == "tables" else SETS)):
        table = pd.DataFrame([{"Set": name} | parts[args.part](name, args)])
        print(*splits.markdown(table).splitlines()[2 if k else 0 :], sep="\n", flush=True)


if __name__ == "__main__":
    main()
