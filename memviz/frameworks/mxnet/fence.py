"""Telling the engine what a planned block's backward pass writes.

The executor inside updates the moving statistics and shares gradient buffers, but the backward of a
Custom operator can only declare reads. The backward of a BatchNorm declares a write to its
statistics and, with global statistics, leaves them as they are. So tiny BatchNorms stand on both
sides of the call, and the engine orders it as it would the plain block.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from memviz.frameworks.mxnet.document import Document
from memviz.frameworks.mxnet.library import import_mxnet

DTYPE = "float16"
"""MKL-DNN passes over it. Its BatchNorm would grow every workspace to the largest yet needed."""


class WriteFence:
    def __init__(self, document: Document, context: Any) -> None:
        self._mx = import_mxnet()
        self.turn, self._one = self._mx.nd.zeros(1, context), self._mx.nd.ones(1, context)
        """Each call writes `turn` going forward and backward, so calls never overlap."""
        self._statistics = [
            [document.nodes[source].name for source, _ in node.inputs[3:5]]
            for node in document.nodes
            if "BatchNorm" in node.op
        ]

    def entrance(self, statistics: Mapping[str, Any]) -> Any:
        """An operand for the call. Once it has its gradient, the statistics count as written."""
        pairs = ((statistics[mean], statistics[variance]) for mean, variance in self._statistics)
        parts = [self._zero(None, *pair).astype(DTYPE, copy=False) for pair in pairs]
        return self._mx.nd.concat(*parts) if parts else self._one

    def exit(self, outputs: list[Any], token: Any) -> list[Any]:
        """The outputs, sliced to the length of a zero that takes its turn before the call does.

        A slice needs no workspace, and leaves its gradient in the plain layout.
        """
        nd, zero = self._mx.nd, self._zero(token, self.turn, self._one).reshape(1)
        return [nd.slice_like(each, zero.broadcast_to(each.shape[:1]), axes=0) for each in outputs]

    def _zero(self, source: Any, mean: Any, variance: Any) -> Any:
        nd = self._mx.nd
        with self._mx.autograd.pause():
            nothing = nd.zeros_like(mean)
            if source is None:
                source = nd.zeros(
                    (1, mean.size), mean.context, mean.dtype if mean.dtype == np.float64 else DTYPE
                )
                source.attach_grad()
        return nd.BatchNorm(
            source, nothing, nothing, mean, variance, fix_gamma=False, use_global_stats=True
        )
