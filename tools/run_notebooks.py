"""Run the notebooks from top to bottom, and keep small static outputs that read anywhere."""

import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient

from memviz.support.files import write_file

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
_WIDGET = "application/vnd.jupyter.widget-view+json"


def execute(path: Path, folder: Path, *, reduced: bool = False, hidden: Iterable[str] = ()) -> Any:
    """A cell's `reduced` metadata is code that runs after it, to shrink the sizes that it set.

    The `hidden` packages cannot be imported.
    """
    notebook = nbformat.read(path, as_version=4)
    if hidden:
        hiding = f"import sys; sys.modules.update({dict.fromkeys(hidden)})"
        notebook.cells.insert(0, nbformat.v4.new_code_cell(hiding))
    for cell in notebook.cells:
        if reduced and "reduced" in cell.metadata:
            cell.source += f"\n{cell.metadata.reduced}"
    client = NotebookClient(notebook, timeout=900, store_widget_state=False)
    return client.execute(cwd=str(folder))


def make_static(notebook: Any) -> None:
    """Drop progress bars, and leave only the words of other widgets."""
    notebook.metadata.pop("language_info", None)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.metadata.pop("execution", None)
            kept = [each for each in cell.outputs if not _is_progress(each)]
            for output in kept:
                output.get("data", {}).pop(_WIDGET, None)
                if "text/html" in output.get("data", {}):
                    del output.data["text/plain"]
            cell.outputs = kept


def _is_progress(output: Any) -> bool:
    return output.output_type == "display_data" and not output.data


if __name__ == "__main__":
    for path in [Path(name) for name in sys.argv[1:]] or NOTEBOOKS:
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as scratch:
            notebook = execute(path, Path(scratch))
        make_static(notebook)
        write_file(path, (nbformat.writes(notebook) + "\n").encode())
        print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)
