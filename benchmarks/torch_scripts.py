"""What a rehearsal of a script costs, and what watching adds to a real step."""

import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import memviz as mv
from benchmarks.common import heading, interleaved, row

LANGUAGE_MODEL = """
import sys
import torch
from transformers import LlamaConfig, LlamaForCausalLM

sizes = dict(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8, use_cache=False)
torch.set_default_dtype(torch.bfloat16)
with torch.device(sys.argv[1]):
    model = LlamaForCausalLM(LlamaConfig(**sizes))
if sys.argv[1] != "meta":
    optimizer = torch.optim.AdamW(model.cuda().parameters(), fused=True)
    while True:
        tokens = torch.randint(128256, (1, 1024)).cuda()
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
"""
TIMED = """
import time
import torch
import torchvision

model, images = torchvision.models.resnet50(), torch.randn(16, 3, 224, 224)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(10):
    start = time.perf_counter()
    model(images).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    print("took", time.perf_counter() - start)
"""


def rehearsal(script: Path) -> None:
    script.write_text(LANGUAGE_MODEL)
    building, rehearsing = interleaved(
        [
            lambda: subprocess.run([sys.executable, script, "meta"], check=True),
            lambda: mv.run(script, ["cpu"], gpu="H100").graph,
        ],
        rounds=2,
    )
    heading("Llama 3 8B's script", "Seconds", "Against twice the first, plus ten seconds")
    row("Importing, and building on the meta device", f"{building:.1f}", "")
    row("Rehearsed, with its graph", f"{rehearsing:.1f}", f"{rehearsing / (2 * building + 10):.2f}")


def watching(script: Path) -> None:
    script.write_text(TIMED)
    seconds: dict[str, list[list[float]]] = {"alone": [], "watched": []}
    for kind in [*seconds] * 2:
        with tempfile.TemporaryFile("w+") as output:
            if kind == "alone":
                subprocess.run([sys.executable, script], stdout=output, check=True)
            else:
                mv.run(script, steps=None, output=output)
            output.seek(0)
            seconds[kind].append(list(map(float, re.findall(r"took (\S+)", output.read()))))
    heading("resnet50 at batch 16, on the CPU", "Alone, seconds", "Watched, against that")
    for name, steps in {"The second step": slice(1, 2), "Later steps": slice(5, None)}.items():
        alone, watched = (
            statistics.median(each for run in runs for each in run[steps])
            for runs in seconds.values()
        )
        row(name, f"{alone:.2f}", f"{watched / alone:.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        rehearsal(Path(folder, "train.py"))
        watching(Path(folder, "train.py"))
