import os
import subprocess
import sys

import pytest

import bayesmf as bmf
from bayesmf.cli import main


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--model hierarchical --sample --set draws=10"])
def test_a_fit_of_other_ratings_compiles_nothing_after_warming(tmp_path, flags):
    empty = {"NUMBA_CACHE_DIR": str(tmp_path), "PYTENSOR_FLAGS": f"base_compiledir={tmp_path}"}
    ratings = bmf.datasets.simulate(users=90, items=50, ratings=2000, seed=3)
    ratings.to_frame().to_csv(tmp_path / "train.csv", index=False)

    def remarks(line):
        command = [sys.executable, "-m", "bayesmf", *line.split(), *flags.split()]
        options = {"cwd": tmp_path, "env": os.environ | empty, "text": True}
        return subprocess.run(command, capture_output=True, check=True, **options).stderr

    assert "compiling" in remarks("warm")
    later = remarks("fit train.csv --rank 5 --out model.nc")
    assert "saved" in later
    assert "compiling" not in later


def test_warming_is_refused_where_nothing_would_be_kept(monkeypatch, capsys):
    for module in ("runtime", "cli.commands"):
        monkeypatch.setattr(f"bayesmf.{module}.prepare_caches", lambda: ["NUMBA_CACHE_DIR"])
    assert main(["warm"]) == 1
    assert "set NUMBA_CACHE_DIR=FOLDER" in capsys.readouterr().err
