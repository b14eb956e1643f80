"""How well the default posterior of ``HierarchicalPMF`` mixes: ``convergence.py [SET...]``."""

import sys
import time
from unittest.mock import patch

import pandas as pd
from honesty import ratings_of
from splits import markdown

import bayesmf as bmf
from bayesmf.evaluation.calibration import inside
from bayesmf.inference.gibbs import sweeps


def measured(train: bmf.Ratings, test: bmf.Ratings) -> dict[str, str]:
    start = time.perf_counter()
    with patch.object(sweeps, "due", wraps=sweeps.due) as due:
        fit = bmf.HierarchicalPMF().sample(train, progress=False)
    seconds, diagnosis = time.perf_counter() - start, fit.diagnose()
    longest = 1 + max(call.args[1] for call in due.call_args_list)
    r_hat, ess = diagnosis.table["r_hat"], diagnosis.table["ess_bulk"]
    return {
        "Sweeps": f"{longest - sweeps.TUNE:,}",
        "Worst R-hat": f"{r_hat.max():.3f}",
        "Least ESS": f"{ess.min():.0f} (`{ess.idxmin()}`)",
        "`diagnose()`": "OK" if diagnosis.ok else "Not OK",
        "Test RMSE": f"{fit.score(test)['rmse']:#.4g}",
        "Inside 89%": f"{inside(fit._record, test, [0.89]).mean():.1%}",
        "Seconds": f"{seconds:.0f}",
    }


if __name__ == "__main__":
    for k, name in enumerate(sys.argv[1:] or ["u1", "1M"]):
        lines = markdown(pd.DataFrame([{"Set": name} | measured(*ratings_of(name))])).splitlines()
        print(*lines[2 if k else 0 :], sep="\n", flush=True)
