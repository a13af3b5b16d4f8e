"""Rehearsals of training scripts against the peaks that their authors measured on real cards."""

import json
import re
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer

import memviz as mv
from benchmarks.common import heading, row
from memviz.support.units import MIB

FOLDER = Path(__file__).with_name("recorded")
SOURCES = tomllib.loads((FOLDER / "runs.toml").read_text())
RUNS = {
    name: {"script": FOLDER / f"{script}.py", "cards": 1, "fits": True, **source, **own}
    for script, source in SOURCES.items()
    for name, own in source["runs"].items()
}


def write_checkpoint(folder: Path, config: dict[str, Any]) -> None:
    """Its weights are a hole in the file, and take no room on the disk."""
    (folder / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(folder)
        )
    index, end = {"__metadata__": {"format": "pt"}}, 0
    for name, weight in model.named_parameters():
        start, end = end, end + 2 * weight.numel()
        index[name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [start, end]}
    header = json.dumps(index).encode()
    header += b" " * (-len(header) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)


def rehearsed(case: dict[str, Any]) -> tuple[mv.Run, str]:
    """With what the script has printed."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        args = case["args"].split()
        if "config" in case:
            write_checkpoint(Path(folder), case["config"])
            args.insert(0, folder)
        run = mv.run(
            case["script"],
            args,
            gpu=case["gpu"],
            cards=case["cards"],
            steps=None,
            graphs=False,
            output=output,
        )
        output.seek(0)
        return run, output.read()


def cells(case: dict[str, Any], run: mv.Run, printed: str) -> list[object]:
    """The script's last figures count, since its source resets the peaks as it does."""
    verdict = "fits" if run.fits else run.problem
    verdict = verdict if run.fits == case["fits"] else f"**Missed:** {verdict}"
    if not run.fits:
        return ["", "", "", "", verdict]
    allocated, reserved = map(int, re.findall(r"peaks (\d+) (\d+)", printed)[-1])
    if run.timeline.allocated_bytes < allocated:
        sys.exit(f"The timeline of {run.name} stays below the peak that the script has printed.")
    found: list[object] = []
    for ours, theirs in ((allocated, case.get("allocated")), (reserved, case.get("reserved"))):
        found += [round(theirs / MIB), f"{ours / theirs - 1:+z.2%}"] if theirs else ["", ""]
    return [*found, verdict]


def main(names: Annotated[list[str] | None, typer.Argument(help=", ".join(RUNS))] = None) -> None:
    if unknown := set(names or ()) - set(RUNS):
        raise typer.BadParameter(f"There is no run {min(unknown)}. --help lists them.")
    print(f"PyTorch {torch.__version__}, transformers {transformers.__version__}")
    heading("Run", "Card", "Allocated, MiB", "Rehearsed", "Reserved, MiB", "Rehearsed", "Verdict")
    for name in names or RUNS:
        case = RUNS[name]
        card = case["gpu"] + f" × {case['cards']}" * (case["cards"] > 1)
        row(name, card, *cells(case, *rehearsed(case)))


if __name__ == "__main__":
    typer.run(main)
