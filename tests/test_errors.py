import pickle

import pytest

import bayesmf as bmf
from bayesmf.cli import main
from bayesmf.cli.flags import spell


@pytest.mark.parametrize("kind", [bmf.DataError, bmf.DataWarning, bmf.FitError, bmf.FitWarning])
def test_advice_survives_pickling_and_is_spelled_for_each_interface(kind):
    sent = kind("The id '{ rating=' is odd.", "Pass {rating}, {ci_prob:0.5} or {layout:'wide'}.")
    error = pickle.loads(pickle.dumps(sent))
    assert error.options == ["rating", "ci_prob", "layout"]
    assert str(error) == "The id '{ rating=' is odd. Pass rating=, ci_prob=0.5 or layout='wide'."
    assert error.render(spell) == (
        "The id '{ rating=' is odd. Pass --rating-column, --ci-prob 0.5 or --layout 'wide'."
    )
    assert kind("Only {text}.").args == ("Only {text}.",)


def test_the_users_own_text_is_never_reworded(tmp_path, capsys):
    (path := tmp_path / "r.csv").write_text("user,item,rating\na rating=x,1,2\na rating=x,1,3\n")
    assert main(["fit", str(path), "--out", str(tmp_path / "model.nc")]) == 1
    message = capsys.readouterr().err
    assert "user 'a rating=x' rates" in message
    assert "Pass --duplicates 'first'" in message
    with pytest.raises(bmf.DataError, match=r"Correct or remove the row\.$"):
        bmf.baselines.GlobalMean().fit([("a rating=\0", 1, 2)])
