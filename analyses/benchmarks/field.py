"""The posterior of ``HierarchicalPMF(likelihood="auto")`` beyond films, beside Biases and myFM.

``field.py [SET...]``. With ``--validation``, a fifth of the training ratings stands in for the
test ratings. myFM has implicit features on both sides, rank 10 and 200 sweeps.
"""

import argparse
import os
import time

import numpy as np
import pandas as pd
from contenders import myfm_implicit
from honesty import SETS
from splits import FIELD, markdown, ratings_of

import bayesmf as bmf
from bayesmf.evaluation import inside
from bayesmf.fit.scoring import average_errors, clipped_error


def myfm_rmse(train: bmf.Ratings, test: bmf.Ratings) -> float:
    means = myfm_implicit(train.to_frame(), test.to_frame(), sweeps=200, rank=10)()
    return average_errors(clipped_error(means, test.values, train.scale))["rmse"]


def measured(train: bmf.Ratings, test: bmf.Ratings, **plan: int | None) -> dict[str, str]:
    peers = {
        "`Biases`": bmf.baselines.Biases().fit(train).score(test)["rmse"],
        "myFM": myfm_rmse(train, test),
    }
    start = time.perf_counter()
    fit = bmf.HierarchicalPMF(likelihood="auto").sample(train, progress=False, **plan)
    seconds, rmse = time.perf_counter() - start, fit.score(test)["rmse"]
    return {
        **{name: f"{x:#.4g}" for name, x in (peers | {'`"auto"`': rmse}).items()},
        "Against the better": f"{rmse / min(peers.values()) - 1:+.2%}",
        "Likelihood": fit.model.likelihood,
        "Noise": fit.model.noise,
        "Inside 89%": f"{np.mean(inside(fit._record, test, [0.89])):.1%}",
        "`diagnose()`": "OK" if fit.diagnose().ok else "Not OK",
        "Seconds": f"{seconds:.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=FIELD, help=f"any of {SETS}".replace("%", "%%"))
    parser.add_argument("--validation", action="store_true")
    for name in ("draws", "tune", "thin"):
        parser.add_argument(f"--{name}", type=int, help="for a shorter run than the default")
    args = parser.parse_intermixed_args()
    os.environ["TQDM_DISABLE"] = "1"  # myFM's bar
    for k, name in enumerate(args.sets):
        train, test = ratings_of(name)
        train, test = train.split(seed=1) if args.validation else (train, test)
        row = measured(train, test, draws=args.draws, tune=args.tune, thin=args.thin)
        lines = markdown(pd.DataFrame([{"Set": name} | row])).splitlines()
        print(*lines[2 if k else 0 :], sep="\n", flush=True)


if __name__ == "__main__":
    main()
