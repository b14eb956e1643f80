"""Time read_ratings against pandas.read_csv on a simulated CSV file in MovieLens's layout.

The target is at most twice the time of pandas, which neither maps the ids nor checks the rows.
"""

import argparse
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

import bayesmf as bmf


def write_csv(path: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    ratings = bmf.datasets.simulate(users=max(rows // 140, 1), items=10_000, ratings=rows)
    frame = ratings.to_frame().take(rng.permutation(rows))
    frame["rating"] -= 0.5 * rng.integers(2, size=rows)
    frame["time"] = rng.integers(800_000_000, 1_700_000_000, rows)
    with path.open("wb") as file:
        file.write(b"userId,movieId,rating,timestamp\n")
        table = pa.Table.from_pandas(frame, preserve_index=False)
        pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ratings.csv")
        write_csv(path, args.rows)
        calls = [partial(read, path) for read in (pd.read_csv, bmf.read_ratings)]
        pairs = np.array(
            [[timeit.timeit(call, number=1) for call in calls] for _ in range(args.repeats)]
        )
    (theirs, ours), ratios = np.median(pairs, axis=0), pairs[:, 1] / pairs[:, 0]
    print(f"{args.rows:,} rows, medians of {args.repeats} pairs of calls")
    print(f"pandas.read_csv  {theirs:6.2f} s")
    print(f"read_ratings     {ours:6.2f} s  ({np.median(ratios):.2f} times pandas; target 2)")
    print(f"single pairs     {ratios.min():.2f} to {ratios.max():.2f} times, first {ratios[0]:.2f}")


if __name__ == "__main__":
    main()
