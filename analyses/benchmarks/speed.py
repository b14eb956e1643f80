"""Time beside other libraries and beside ourselves, with two threads. Run nothing beside it."""

import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from contenders import CONTENDERS, SWEEPS, pymc_gathered
from splits import Rows, main, peak_memory, process, split

import bayesmf as bmf

PICTURE = Path(__file__).parents[2] / "docs" / "images" / "rmse-against-time.png"


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.1f} s"


def in_turn(calls: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Return the median seconds of each call, after a first that may compile."""
    rounds = [[timeit.timeit(x, number=1) for x in calls.values()] for _ in range(repeats + 1)]
    return dict(zip(calls, np.median(rounds[1:], axis=0), strict=True))


def compared(seconds: dict[str, float]) -> Rows:
    first = next(iter(seconds.values()))
    for name, each in seconds.items():
        yield {"Work": name, "Time": duration(each), "Times the first": f"{each / first:.3g}"}


def frames() -> list[pd.DataFrame]:
    return [part.to_frame()[["user", "item", "rating"]] for part in split("1M")]


def contend(name: str, train: pd.DataFrame, test: pd.DataFrame) -> tuple[float, float, float]:
    few = train[:5000]
    CONTENDERS[name](few, few)  # imports, and loads compiled code
    start = time.perf_counter()
    predict = CONTENDERS[name](train, test)
    seconds, peak = time.perf_counter() - start, peak_memory()
    return seconds, np.sqrt(np.mean((np.clip(predict(), 1, 5) - test["rating"]) ** 2)), peak


def peers() -> Rows:
    """From a DataFrame of 1M to a fitted model, each in its own process. It draws the plot."""
    given, points = frames(), {}
    for name in CONTENDERS:
        with process() as pool:
            seconds, rmse, peak = pool.submit(contend, name, *given).result()
        points[name] = seconds, rmse
        row = {"Fit": name, "Test RMSE": f"{rmse:.4f}", "Time": duration(seconds)}
        yield row | {"Peak memory": f"{peak:.2f} GB"}
    plot(points)


def plot(points: dict[str, tuple[float, float]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, point in points.items():
        mine, label = "bayesmf" in name, name.removeprefix("bayesmf, ").replace("`", "")
        left = mine and "Constrained" not in name  # it all but coincides with AdaptivePMF
        axes.plot(*point, "o" if mine else "s", color=(color := "C0" if mine else "0.35"))
        style = {"ha": "right" if left else "left", "va": "center", "color": color, "fontsize": 9}
        axes.annotate(label, point, (-6 if left else 6, 0), textcoords="offset points", **style)
    axes.set(xscale="log", xlabel="Seconds from a DataFrame to a fitted model")
    axes.set(ylabel="Test RMSE, in stars", title="MovieLens 1M: bayesmf (blue) and others (grey)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.15)
    axes.set_xlim(left=axes.get_xlim()[0] / 3)  # room for the labels
    figure.savefig(PICTURE, dpi=110)


def smurff() -> Rows:
    """50 sweeps of Bayesian PMF on 1M with their set-up, divided by 50."""
    seconds = in_turn({name: partial(x, *frames()) for name, x in SWEEPS.items()}, 3)
    return compared({name: x / 50 for name, x in seconds.items()})


def sweeps() -> Rows:
    """A sweep of one chain of `HierarchicalPMF`, once its priors are held. No draw is kept."""
    large, small = split("1M")[0], bmf.datasets.simulate(users=60, items=50, ratings=1000)
    cases = {"1M, ordinal": large, "1M, normal": large, "1,000 ratings, ordinal": small}

    def run(name: str, count: int) -> None:
        model = bmf.HierarchicalPMF(likelihood=name.split()[-1])
        model.sample(cases[name], chains=1, tune=5, draws=count, thin=count)

    seconds = in_turn({(x, n): partial(run, x, n) for x in cases for n in (15, 75)}, 3)
    return compared({x: (seconds[x, 75] - seconds[x, 15]) / 60 for x in cases})


def ranks() -> Rows:
    """The default posterior of u1 at two ranks."""
    train = split("u1")[0]
    calls = {f"Rank {x}": partial(bmf.HierarchicalPMF(rank=x).sample, train) for x in (30, 100)}
    return compared(in_turn(calls, 1))


def shell(other: str) -> Rows:
    """``bayesmf fit`` on u1 with warm caches, beside a checkout of another commit."""
    ratings = Path(os.environ["BAYESMF_DATA"], "ml-100k", "u1.base").resolve()
    command = [sys.executable, "-m", "bayesmf", "fit", ratings, "--out"]
    with tempfile.TemporaryDirectory() as folder:

        def run(name: str, checkout: Path) -> None:
            env = os.environ | {"PYTHONPATH": str(checkout), "PYTHONDONTWRITEBYTECODE": ""}
            subprocess.run([*command, name], cwd=folder, env=env, check=True, capture_output=True)

        both = {"This": Path(bmf.__file__).parents[1], "Other": Path(other).resolve()}
        return compared(in_turn({x: partial(run, f"{x}.nc", y) for x, y in both.items()}, 5))


def reading() -> Rows:
    """10 million rows of CSV. pandas neither maps the ids nor checks the rows."""
    rng, rows = np.random.default_rng(0), 10_000_000
    frame = bmf.datasets.simulate(users=rows // 140, items=10_000, ratings=rows).to_frame()
    frame = frame.sample(frac=1, random_state=0).assign(time=rng.integers(8e8, 17e8, rows))
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(path := Path(folder, "ratings.csv"), index=False)
        readers = {"`pandas.read_csv`": pd.read_csv, "`read_ratings`": bmf.read_ratings}
        return compared(in_turn({name: partial(x, path) for name, x in readers.items()}, 5))


def serving() -> Rows:
    """A `PMF` of MovieLens 1M. The bare product knows no ids, biases or rated items."""
    fit = bmf.PMF().fit(ratings := bmf.datasets.load("ml-1m"))
    users, items = (fit.idata["posterior"][f"{x}_factors"].data[0, 0] for x in ("user", "item"))
    newcomer = ratings.to_frame().query("user == 2").assign(user=-1)
    calls = {
        "A bare product with `argpartition`": lambda: np.argpartition(users @ items.T, -10),
        "Everyone's top 10": fit.recommend,
        "Folding in a new user": partial(fit.fold_in, newcomer),
    }
    return compared(in_turn(calls, 5))


def gradient() -> Rows:
    """PMF's log density and gradient on 1M, beside the same model as a PyMC user would write it."""
    fused = bmf.PMF(rank=30).build(split("1M")[0])
    point, rng, calls = fused.initial_point(), np.random.default_rng(0), {}
    point = {name: rng.normal(0, 0.1, np.shape(x)) for name, x in point.items()}
    for name, model in {"`PMF().build`": fused, "Plain PyMC": pymc_gathered(fused)}.items():
        moving = [model[rv.name] for rv in fused.free_RVs if rv.name != "noise_precision"]
        outputs = [model.logp(jacobian=False), model.dlogp(moving, jacobian=False)]
        calls[name] = partial(model.compile_fn(outputs, inputs=model.value_vars), point)
    for ours, theirs in zip(*(call() for call in calls.values()), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
    return compared(in_turn(calls, 9))


if __name__ == "__main__":
    # Every library threads its own loops, and is slowed if BLAS adds threads inside them.
    settings = {"BAYESMF_THREADS": "2", "OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"}
    if any(os.environ.get(name) != x for name, x in settings.items()):  # they are read on import
        os.execve(sys.executable, sys.orig_argv, os.environ | settings | {"TQDM_DISABLE": "1"})
    main(__doc__, peers, smurff, sweeps, ranks, shell, reading, serving, gradient)
