"""MXNet's own figures, got without memviz."""

import os
import re
from unittest import mock

import mxnet as mx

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


def order(symbol, shapes):
    """Each step's kind of operator, and whether it is a twin."""
    steps = re.findall(r"^Op:(\S+), Name=(.*)$", bind(symbol, shapes).debug_str(), re.M)
    return [(kind, name.endswith("_mirror")) for kind, name in steps]
