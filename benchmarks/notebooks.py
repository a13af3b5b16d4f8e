"""Each notebook at full size, against importing PyTorch and transformers."""

import subprocess
import sys
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.common import heading, interleaved, row
from memviz.support.scratch import scratch_folder
from tools.run_notebooks import NOTEBOOKS, execute

IMPORTS = "import torch; from transformers import LlamaForCausalLM"


def seconds(cell: Any) -> float:
    times = cell.metadata.execution
    start, end = (times[f"iopub.status.{each}"] for each in ("busy", "idle"))
    return (datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds()


def main(paths: list[Path]) -> None:
    [baseline] = interleaved([partial(subprocess.run, [sys.executable, "-c", IMPORTS])], 3)
    heading(f"The imports take {baseline:.1f} s", "Real training", "The rest", "In imports")
    for path in paths:
        with scratch_folder() as folder:
            cells = [each for each in execute(path, folder).cells if each.cell_type == "code"]
        training = sum(seconds(e) for e in cells if "trains" in e.metadata.get("tags", ()))
        rest = sum(map(seconds, cells)) - training
        row(path.stem, f"{training:.0f} s", f"{rest:.0f} s", f"{rest / baseline:.1f}")


if __name__ == "__main__":
    main([Path(name) for name in sys.argv[1:]] or NOTEBOOKS)
