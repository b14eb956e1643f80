import os
import re
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.util import run_sync

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("analyses/*.ipynb"))


@pytest.fixture(params=NOTEBOOKS, ids=lambda path: path.stem)
def notebook(request):
    return nbformat.read(request.param, as_version=4)


def code(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def figures(notebook):
    return sum("image/png" in x.get("data", {}) for cell in code(notebook) for x in cell.outputs)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """The notebooks share one process, and so its imports and compiled code, but no names."""
    env = {name: x for name, x in os.environ.items() if name != "MPLBACKEND"}
    manager = AsyncKernelManager()
    folder = str(tmp_path_factory.mktemp("notebooks"))
    run_sync(manager.start_kernel)(cwd=folder, env=env | {"BAYESMF_QUICK": "1"})
    yield manager
    run_sync(manager.shutdown_kernel)()


@pytest.mark.slow
def test_it_runs_on_simulated_ratings(notebook, kernel):
    stored, client = figures(notebook), NotebookClient(notebook, km=kernel)
    notebook.cells.insert(0, nbformat.v4.new_code_cell("%reset -f"))
    client.execute()
    client.kc.stop_channels()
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
