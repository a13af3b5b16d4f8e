"""Putting a plan on a model."""

from typing import Any

from memviz.core.plan import Plan
from memviz.core.workload import Workload
from memviz.frameworks.mxnet.document import Document
from memviz.frameworks.mxnet.library import import_mxnet
from memviz.frameworks.mxnet.loading import load
from memviz.frameworks.mxnet.marks import Outline
from memviz.frameworks.mxnet.portable import PortableSymbol, unplanned
from memviz.frameworks.mxnet.tracing import read_in_child


def planned_model(workload: Workload, plan: Plan) -> Any:
    """A block for a block, and a new Symbol for anything else."""
    mx = import_mxnet()
    if isinstance(workload.model, mx.gluon.Block) and workload.until is None:
        from memviz.frameworks.mxnet.gluon import PlannedBlock

        return PlannedBlock(unplanned(workload.model), plan)
    document = planned_document(workload, plan)
    with mx.np_shape(document.numpy_shapes):
        return mx.sym.load_json(document.text())


def planned_document(workload: Workload, plan: Plan) -> Document:
    source = PortableSymbol.of(workload)
    document = source.document
    if isinstance(workload.model, Document):  # a file: let MXNet meet it in a child process first
        [document] = read_in_child(_upgraded, [source])
    return Outline.of(document).for_training(plan)


def _upgraded(source: PortableSymbol) -> Document:
    return Document.of(load(source))
