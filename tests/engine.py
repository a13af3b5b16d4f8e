"""MXNet's own figures, got without memviz."""

import os
import re
from unittest import mock

import mxnet as mx
import numpy as np

MIB = 1 << 20


def bind(symbol, shapes, *, training=True, frozen=(), **environment):
    def request(name):
        fed = name in shapes or name.endswith("label")
        return "write" if training and not fed and name not in frozen else "null"

    with mock.patch.dict(os.environ, environment):
        requests = {name: request(name) for name in symbol.list_arguments()}
        return symbol.simple_bind(mx.cpu(), grad_req=requests, **shapes)


def pool_mib(symbol, shapes, **options):
    return int(re.search(r"Total (\d+) MB", bind(symbol, shapes, **options).debug_str())[1])


def trained(symbol, shapes, *, frozen=()):
    """Outputs, gradients and statistics by name, after two steps on seeded values."""
    arguments = symbol.list_arguments()
    fed = {*shapes, *frozen, *(name for name in arguments if name.endswith("label"))}
    executor = symbol.simple_bind(
        mx.cpu(),
        grad_req={name: "null" if name in fed else "write" for name in arguments},
        **shapes,
    )
    random = np.random.default_rng(0)
    mx.random.seed(0)
    for array in executor.aux_arrays:
        array[:] = 0.5
    for _ in range(2):  # on other values, so that nothing is right by being left over
        for name, array in zip(arguments, executor.arg_arrays, strict=True):
            is_label = name.endswith("label")
            values = np.ones(array.shape) if is_label else _values(random, array.shape)
            mx.nd.array(values, dtype=array.dtype).copyto(array)
        outputs = executor.forward(is_train=True)
        seen = {f"output {n}": each.asnumpy() for n, each in enumerate(outputs)}
        executor.backward([mx.nd.array(random.random(o.shape), dtype=o.dtype) for o in outputs])
        mx.nd.waitall()
    arrays = executor.grad_dict | executor.aux_dict
    return seen | {name: each.asnumpy() for name, each in arrays.items() if each is not None}


def _values(random, shape):
    """Within most operators' domain. A square matrix is positive definite."""
    values = random.uniform(0.05, 0.45, shape)
    if len(shape) == 2 and shape[0] == shape[1]:
        return (values + values.T) / shape[0] + np.eye(shape[0]) * 0.7
    return values / (np.prod(shape[1:]) / 4 if len(shape) == 4 and shape[-1] <= 3 else 1)


def differences(ours, theirs):
    """The names whose values differ by more than another order of summing explains."""
    weights = [each for name, each in theirs.items() if not name.startswith("output")]
    scale = max(np.nanmax(np.abs(each), initial=0) for each in weights)
    return [
        name
        for name, expected in theirs.items()
        if not np.allclose(ours[name], expected, 1e-5, 1e-6 * scale, equal_nan=True)
    ]


def order(symbol, shapes):
    """Each step's kind of operator, and whether it is a twin."""
    steps = re.findall(r"^Op:(\S+), Name=(.*)$", bind(symbol, shapes).debug_str(), re.M)
    return [(kind, name.endswith("_mirror")) for kind, name in steps]
