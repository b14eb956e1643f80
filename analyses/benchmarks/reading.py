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
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ratings.csv")
        write_csv(path, args.rows)
        theirs, ours = (
            min(timeit.repeat(partial(read, path), number=1, repeat=args.repeats))
            for read in (pd.read_csv, bmf.read_ratings)
        )
    print(f"{args.rows:,} rows, best of {args.repeats}")
    print(f"pandas.read_csv  {theirs:6.2f} s")
    print(f"read_ratings     {ours:6.2f} s  ({ours / theirs:.2f} times pandas; target 2)")


if __name__ == "__main__":
    main()
