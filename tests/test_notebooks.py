import re

import nbformat
import pytest
from nbclient.exceptions import CellExecutionError
from snapshots import dumped, training

from tools.run_notebooks import NOTEBOOKS, execute

FRAMEWORKS = ("mxnet", "torch", "paddle", "tensorflow")


def outputs_of(path, folder, hidden):
    cells = execute(path, folder, reduced=True, hidden=hidden).cells
    return [each for cell in cells for each in cell.get("outputs", ())]


@pytest.mark.parametrize("number", [1, 2, 6, 8, 9, 10])
def test_without_frameworks_a_cell_says_what_it_needs_and_the_notebook_goes_on(number, tmp_path):
    path = NOTEBOOKS[number - 1]
    said = [each.get("text", "") for each in outputs_of(path, tmp_path, FRAMEWORKS)]
    assert re.match("Some cells will be skipped without .*(%pip install|make lab)", said[0], re.S)
    assert (
        sum("Skipped: this cell needs" in each for each in said)
        == path.read_text().count("%needs")
        > 0
    )


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_quietly_at_reduced_sizes(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    monkeypatch.delenv("MXNET_SUBGRAPH_BACKEND")
    dumped(training().snapshot(), tmp_path / "memory.pickle")
    needed = " ".join(re.findall(r"%needs .*", path.read_text()))
    hidden = [each for each in (*FRAMEWORKS, "jupyterlab") if each not in needed]
    outputs = outputs_of(path, tmp_path, hidden)
    assert {each.name for each in tmp_path.iterdir()} <= {"figures", "memory.pickle"}
    assert not any("Skipped" in each.get("text", "") for each in outputs)
    plots = re.findall(r"mv\.plot\.(?!save)\w+\(", path.read_text())
    assert sum("image/png" in each.get("data", ()) for each in outputs) == len(plots)
    assert [each.text for each in outputs if each.get("name") == "stderr"] == []


def test_a_wrong_path_to_a_snapshot_is_an_error(tmp_path):
    with pytest.raises(CellExecutionError, match=r"Cannot read memory\.pickle"):
        outputs_of(NOTEBOOKS[11], tmp_path, FRAMEWORKS)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_is_committed_with_small_static_outputs(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert "widget-view" not in path.read_text()
    assert path.stat().st_size < 400_000
    assert path == NOTEBOOKS[0] or path.name in NOTEBOOKS[0].read_text()
