"""How far the least-memory plans of PyTorch graphs lie above what no plan can pass."""

from functools import partial

import torch
import torchvision

import memviz as mv
from benchmarks.common import heading, row, timed
from benchmarks.torch_subjects import gpt2, llama, resnet50

subjects = {"resnet50, batch 8": resnet50, "GPT-2, 2×256": gpt2, "A small Llama, 4×512": llama}
graphs = {
    name: mv.trace(subject.module, subject.inputs, loss=subject.loss, keep_output=False)
    for name, build in subjects.items()
    for subject in [build("cpu")]
}
images = torch.empty(16, 3, 224, 224)
graphs["densenet121, batch 16"] = mv.trace(
    torchvision.models.densenet121(), (images,), keep_output=False
)
graphs |= {
    name: mv.trace(name, keep_output=False) for name in mv.zoo.names() if name.startswith("torch:")
}
mv.lower_bound(mv.zoo.graph("tensorflow:resnet-50"))  # loads the compiled code

heading("Network", "Our plan (MiB)", "Lower bound", "Gap", "The bound took")
for name, graph in graphs.items():
    peak = mv.simulate(graph, mv.search_plan(graph, progress=False)).peak_bytes
    bound, seconds = timed(partial(mv.lower_bound, graph))
    sizes = (f"{each / 2**20:,.1f}" for each in (peak, bound))
    row(name, *sizes, f"{peak / bound - 1:.1%}", f"{seconds:.1f} s")
