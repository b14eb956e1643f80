"""Use each dependency once, on ratings so few that only compiling takes time."""

from pathlib import Path
from tempfile import TemporaryDirectory

import arviz as az
import numpy as np
import polars as pl

import bayesmf as bmf

frame = bmf.datasets.simulate(users=60, items=40, ratings=1200).to_frame()
train, test = bmf.Ratings.from_frame(pl.DataFrame(frame.to_dict("list"))).split()
model = bmf.PMF(rank=2, biases=False)
fits = {
    "mean": bmf.baselines.GlobalMean().fit(train),
    "map": model.fit(train),
    "nuts": model.sample(train, sampler="nuts", draws=20, tune=50, chains=1, progress=False),
    "ordinal": bmf.HierarchicalPMF(rank=2, likelihood="ordinal").sample(train, draws=30, tune=30),
}
table = bmf.compare(fits, test)
print(table[["rmse", "elpd"]])
assert np.isfinite(table["rmse"]).all()
assert table.loc["ordinal", "rmse"] < table.loc["mean", "rmse"]
assert len(fits["ordinal"].summary())

with TemporaryDirectory() as name:
    folder = Path(name)
    for suffix in ("csv", "parquet", "xlsx"):
        getattr(frame, f"to_{suffix.replace('xlsx', 'excel')}")(folder / f"ratings.{suffix}")
        assert bmf.read_ratings(folder / f"ratings.{suffix}").to_frame().equals(frame)
    (folder / "items.csv").write_text("item,plot\n1,A shark\n")
    assert bmf.read_features(folder / "items.csv", text="plot").loc[1, "plot"] == ["a", "shark"]
    fits["ordinal"].save(folder / "model.nc")
    assert bmf.load(folder / "model.nc").recommend([0]).equals(fits["ordinal"].recommend([0]))
    az.plot_compare(table, backend="matplotlib").savefig(folder / "comparison.png")
