import re
import runpy
import sys
from pathlib import Path

import pytest

import bayesmf as bmf

SCRIPTS = sorted((Path(__file__).parents[2] / "models").glob("*.py"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayesmf.FitWarning")
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_a_script_beats_the_mean_on_a_ratings_file(script, tmp_path, monkeypatch, capsys):
    frame = bmf.datasets.simulate(users=100, items=60, ratings=4000, seed=0).to_frame()
    frame.to_csv(tmp_path / "ratings.csv", index=False)
    monkeypatch.setattr(sys, "argv", [str(script), str(tmp_path / "ratings.csv")])
    runpy.run_path(str(script), run_name="__main__")
    assert float(re.search(r"rmse\s+([\d.]+)", capsys.readouterr().out)[1]) < frame["rating"].std()
