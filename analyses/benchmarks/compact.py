"""The default posterior of 1M beside its compact form: ``compact.py [CHECKPOINT]``.

With a file's name, the posterior is kept there, and a second run does not sample it again.
"""

import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from serving import best_time
from splits import markdown, split

import bayesmf as bmf


def measured(fit: bmf.Fit, test: bmf.Ratings) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        fit.save(path := Path(folder, "model.nc"))
        size = path.stat().st_size
    score = fit.score(test)
    return {
        "File": f"{size / 1e6:,.0f} MB",
        "Test RMSE": f"{score['rmse']:.4f}",
        "Inside 89%": f"{score['coverage']:.2%}",
        "Log score a rating": f"{score['elpd'] / len(test):.4f}",
        "Everyone's top 10": f"{best_time(fit.recommend, 3):.2f} s",
    }


if __name__ == "__main__":
    train, test = split("1M")
    whole = bmf.HierarchicalPMF().sample(train, checkpoint=next(iter(sys.argv[1:]), None))
    start = time.perf_counter()
    small = whole.compact()
    print(f"{small}\nCompacted in {time.perf_counter() - start:.0f} s\n")
    rows = [{"Form": x} | measured(y, test) for x, y in (("Whole", whole), ("Compact", small))]
    print(markdown(pd.DataFrame(rows)))
    for method in ("recommend", "similar_items"):
        lists = [getattr(fit, method)().iloc[:, [0, 2]] for fit in (whole, small)]
        print(f"{method}: {len(pd.merge(*lists)) / len(lists[0]):.1%} of the entries are the same")
