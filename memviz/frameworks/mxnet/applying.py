"""Putting a plan on a model."""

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
from memviz.frameworks.mxnet.source import Source, unplanned
from memviz.frameworks.mxnet.tracing import SECONDS_A_TRACE


def planned_model(workload: Workload, plan: Plan, *, cuda: bool) -> Any:
    """A block for a block, and a new Symbol for anything else."""
    mx = import_mxnet()
    if isinstance(workload.model, mx.gluon.Block) and workload.until is None:
        from memviz.frameworks.mxnet.gluon import PlannedBlock

        return PlannedBlock(unplanned(workload.model), plan)
    document = planned_document(workload, plan, cuda=cuda)
    with mx.np_shape(document.numpy_shapes):
        return mx.sym.load_json(document.text())


def planned_document(workload: Workload, plan: Plan, *, cuda: bool) -> Document:
    source = Source.of(workload)
    document = source.document
    if isinstance(workload.model, Document):  # a file: let MXNet meet it in a child process first
        job = partial(_upgraded, source)
        [document] = worker.stream(job, environment=ENGINE_SETTINGS, timeout=SECONDS_A_TRACE)
    return Outline.of(document).marked(document, plan, cuda=cuda)


def _upgraded(source: Source) -> Iterator[Document]:
    yield Document.of(load(source))
