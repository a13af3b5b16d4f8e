"""Putting a plan on a symbol."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from memviz.core.plan import Plan
from memviz.core.workload import Workload
from memviz.frameworks import worker
from memviz.frameworks.mxnet.document import Document
from memviz.frameworks.mxnet.library import ENGINE_SETTINGS, import_mxnet
from memviz.frameworks.mxnet.loading import load
from memviz.frameworks.mxnet.marks import Outline
from memviz.frameworks.mxnet.source import Source
from memviz.frameworks.mxnet.tracing import SECONDS_A_TRACE


def planned_symbol(workload: Workload, plan: Plan, *, cuda: bool) -> Any:
    """A new Symbol that carries this plan and no other."""
    source = Source.of(workload)
    document = source.document
    if isinstance(workload.model, Document):  # a file: let MXNet meet it in a child process first
        job = partial(_upgraded, source)
        [document] = worker.stream(job, environment=ENGINE_SETTINGS, timeout=SECONDS_A_TRACE)
    planned = Outline.of(document).marked(document, plan, cuda=cuda)
    mx = import_mxnet()
    with mx.np_shape(document.numpy_shapes):
        return mx.sym.load_json(planned.text())


def _upgraded(source: Source) -> Iterator[Document]:
    yield Document.of(load(source))
