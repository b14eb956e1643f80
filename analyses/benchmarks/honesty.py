"""What each model expects of itself beside what it gets, and whether it warns when it should.

``honesty.py fit|sample [SET...]``. With ``--validation``, a fifth of the training ratings stands
in for the test ratings. The checks' time is that of the expected error and of any trials.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from unittest import mock

import pandas as pd
from splits import FIELD, markdown, ratings_of

import bayesmf as bmf
from bayesmf import completion
from bayesmf.evaluation import inside
from bayesmf.inference import driver

SETS = ["u1", "1M", "MT", *FIELD, "90% fives", "95% fives"]
MODELS = ["PMF", "ConstrainedPMF", "AdaptivePMF", "HierarchicalPMF", "WSNM"]
CHECKS = [(driver, "_checked_point"), (driver, "_checked_posterior"), (completion, "_audited")]


def timed(method: Callable, train: bmf.Ratings) -> tuple[bmf.Fit, dict[str, str]]:
    checks = []

    def clocked(check: Callable) -> Callable:
        def run(*args):
            began = time.process_time()
            record = check(*args)
            checks.append(time.process_time() - began)
            return record

        return run

    with ExitStack() as stack:
        for owner, name in CHECKS:
            stack.enter_context(mock.patch.object(owner, name, clocked(getattr(owner, name))))
        began = time.process_time()
        fit = method(train)
    seconds = time.process_time() - began
    return fit, {"CPU s": f"{seconds:.2f}", "In checks": f"{sum(checks):.2f}"}


def measured(fit: bmf.Fit, test: bmf.Ratings, baseline: float) -> dict[str, str]:
    rmse, record = fit.score(test)["rmse"], fit._record
    row = {"Test RMSE": f"{rmse:.4g}", "Against `Biases`": f"{rmse / baseline - 1:+.1%}"}
    if record.is_posterior:
        row["Inside 89%"] = f"{inside(record, test, [0.89]).mean():.1%}"
    else:
        row["Expected, against test"] = f"{record.error_sd / rmse - 1:+.1%}"
    excess = record.excess_error
    return row | {"Warns": "" if record.ok else f"{excess:+.1%}" if excess else fit.status}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=["fit", "sample"])
    parser.add_argument("sets", nargs="*", default=SETS)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--likelihood", help="for the PMF models, in place of their default")
    parser.add_argument("--validation", action="store_true")
    args = parser.parse_intermixed_args()
    warnings.simplefilter("ignore", bmf.FitWarning)
    warnings.simplefilter("ignore", bmf.DataWarning)
    options = {"likelihood": args.likelihood} if args.likelihood else {}
    models = {x: getattr(bmf, x)(**options if "PMF" in x else {}) for x in args.models}
    methods = {k: getattr(x, args.method) for k, x in models.items() if hasattr(x, args.method)}
    brief = {"draws": 2, "tune": 2} if args.method == "sample" else {}
    for method in methods.values():  # so that no time includes compiling
        method(bmf.datasets.simulate(), **brief)
    first = True
    for name in args.sets:
        train, test = ratings_of(name)
        train, test = train.split(seed=1) if args.validation else (train, test)
        biases = bmf.baselines.Biases().fit(train)
        fits = {"Biases": (biases, {})} if args.method == "fit" else {}
        fits |= {model: timed(method, train) for model, method in methods.items()}
        baseline = biases.score(test)["rmse"]
        rows = [
            {"Set": name, "Model": f"`{model}`"} | measured(fit, test, baseline) | times
            for model, (fit, times) in fits.items()
        ]
        lines = markdown(pd.DataFrame(rows)).splitlines()
        print(*lines[0 if first else 2 :], sep="\n", flush=True)
        first = False


if __name__ == "__main__":
    main()
