import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

pytestmark = pytest.mark.slow

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("analyses/*.ipynb"))


@pytest.fixture(params=NOTEBOOKS, ids=lambda path: path.stem)
def notebook(request):
    return nbformat.read(request.param, as_version=4)


def code(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def figures(notebook):
    return sum("image/png" in x.get("data", {}) for cell in code(notebook) for x in cell.outputs)


def test_it_runs_on_simulated_ratings(notebook, tmp_path, monkeypatch):
    monkeypatch.setenv("BAYESMF_QUICK", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    stored = figures(notebook)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert figures(notebook) == stored > 0


def test_it_was_run_in_order_and_is_clean(notebook):
    cells = code(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    for output in (output for cell in cells for output in cell.outputs):
        assert output.output_type != "error"
        assert output.get("name") != "stderr"
        text = output.get("text") or output.data["text/plain"]
        assert not re.search(r"(?<!\w)/\w+/", text), "an output holds a path"
    assert len(nbformat.writes(notebook)) < 500_000
