"""The default posterior's convergence, accuracy and time: ``convergence.py [SET...]``.

The film sets get ``HierarchicalPMF()``, and the others its ``likelihood="auto"``, unless a set is
named with a likelihood, as in ``ccle:censored``. "small" is ``AdaptivePMF()`` on 1,000 ratings.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import warnings
from unittest.mock import patch

import pandas as pd
from splits import FIELD, markdown, ratings_of

import bayesmf as bmf


def prepared(case: str, validation: bool) -> tuple[bmf.AdaptivePMF, bmf.Ratings, bmf.Ratings]:
    name, _, likelihood = case.partition(":")
    if name == "small":
        model = bmf.AdaptivePMF()
        train, test = bmf.datasets.simulate(users=100, items=50, ratings=1250).split()
    else:
        model = bmf.HierarchicalPMF(
            likelihood=likelihood or ("auto" if name in FIELD else "normal")
        )
        train, test = ratings_of(name)
    train, test = train.split(seed=1) if validation else (train, test)
    few = bmf.datasets.simulate(users=30, items=20, ratings=150)
    type(model)().sample(few, tune=60, draws=8, progress=False).diagnose()  # compiles, and imports
    return model, train, test


def facts(fit: bmf.Fit, test: bmf.Ratings, seconds: float) -> dict[str, object]:
    return {
        "Sweeps": f"{fit.idata['sampler_state'].attrs['sweeps']:,}",
        "Test RMSE": f"{fit.score(test)['rmse']:#.5g}",
        "Seconds": round(seconds, 1),
    }


def timed(case: str, validation: bool) -> dict[str, object]:
    """Use only the public API, which another version has too."""
    (model, train, test), start = prepared(case, validation), time.perf_counter()
    return facts(model.sample(train, progress=False), test, time.perf_counter() - start)


def measured(case: str, validation: bool) -> dict[str, object]:
    from bayesmf.evaluation import inside
    from bayesmf.inference import driver

    model, train, test = prepared(case, validation)
    check, began = driver._checked_posterior, []

    def clocked(*arguments: object) -> object:
        began.append(time.perf_counter())
        return check(*arguments)

    start = time.perf_counter()
    with patch.object(driver, "_checked_posterior", clocked):
        fit = model.sample(train, progress=False)
    end, table = time.perf_counter(), fit.diagnose().table
    r_hat, ess = table["r_hat"], table["ess_bulk"]
    return {
        "Set": case,
        "Likelihood": fit.model.likelihood + ", shared noise" * ("'shared'" in repr(fit.model)),
        **facts(fit, test, end - start),
        "Worst R-hat": f"{r_hat.max():.3f}",
        "Least ESS": f"{ess.min():.0f}, `{ess.idxmin()}`",
        "`diagnose()`": "OK" if fit.diagnose().ok else "Not OK",
        "Inside 89%": f"{inside(fit._record, test, [0.89]).mean():.1%}",
        "Of which the check": f"{(end - began[0]) / (end - start):.0%}",
    }


def by_other(checkout: str, case: str) -> dict[str, object]:
    command, settings = [sys.executable, __file__, "--json", case], {"PYTHONPATH": checkout}
    return json.loads(subprocess.check_output(command, env=os.environ | settings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=["small", "u1", "1M", "MT", *FIELD])
    parser.add_argument("--beside", metavar="FOLDER", help="a checkout of another version")
    parser.add_argument("--validation", action="store_true", help="judge on training ratings")
    parser.add_argument("--json", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_intermixed_args()
    warnings.simplefilter("ignore", bmf.FitWarning)
    for k, case in enumerate(args.sets):
        row = (timed if args.json else measured)(case, args.validation)
        if args.beside:
            other = by_other(args.beside, case)
            row |= {f"The other's {x}": other[x] for x in ("Sweeps", "Test RMSE", "Seconds")}
            row["Times as fast"] = f"{other['Seconds'] / row['Seconds']:.1f}"
        lines = markdown(pd.DataFrame([row])).splitlines()[2 if k else 0 :]
        print(json.dumps(row) if args.json else "\n".join(lines), flush=True)


if __name__ == "__main__":
    main()
