"""Importing MXNet, and making sense of what it says."""

import os
import re
import sys
from typing import Any

import numpy

from memviz.frameworks.messages import as_clause, imported
from memviz.support.errors import MissingFrameworkError, PlanError

ENGINE_SETTINGS = {
    "MXNET_SUBGRAPH_BACKEND": "NONE",
    "MXNET_SUBGRAPH_VERBOSE": "0",
    "MXNET_USE_FUSION": "0",
    "MXNET_BACKWARD_DO_MIRROR": "0",
    "MXNET_ELIMINATE_COMMON_EXPR": "1",
    "NNVM_EXEC_MATCH_RANGE": "16",
    "NNVM_EXEC_NUM_TEMP": "1",
    "NNVM_AUTO_SEARCH_MATCH_RANGE": "0",
}
"""The engine that the simulation describes: its defaults, with operator fusion off."""

_SPOILS_A_PLAN = {
    "MXNET_BACKWARD_DO_MIRROR": "recomputes what a plan must keep, and gradients may be wrong",
    "MXNET_USE_FUSION": "fuses operators on a GPU, where a plan then saves less or fails to bind",
}

_INSTALL = (
    'Install it in Python 3.11 with `pip install mxnet==1.9.1 "numpy==1.23.5"`, '
    "or run `make lab` in a clone of memviz."
)


def import_mxnet() -> Any:
    try:
        return imported("mxnet", "MXNet", _INSTALL)
    except AttributeError:
        raise MissingFrameworkError(
            f"MXNet does not import beside NumPy {numpy.__version__}. {_INSTALL}"
        ) from None
    except OSError as error:
        raise MissingFrameworkError(_missing_library(str(error))) from None


def settle_for_plans() -> None:
    """Turn off, for this process, what no symbol can turn off for itself. Each bind reads these."""
    for name, harm in _SPOILS_A_PLAN.items():
        if os.environ.setdefault(name, "0").lower() not in ("0", "false"):
            raise PlanError(f"With {name}={os.environ[name]}, MXNet {harm}. Unset it.")


def _missing_library(cause: str) -> str:
    if "libcuda.so" in cause:
        return (
            "The CUDA build of MXNet needs the NVIDIA driver, and none was found. "
            "Install the driver, or switch to the CPU build: `make lab` without CUDA=1."
        )
    if re.search(r"lib(cu|nccl|nv)", cause):
        return (
            f"The CUDA build of MXNet lacks a CUDA 11 library ({cause}). "
            "`make lab CUDA=1` and environment-cuda.yml both install them."
        )
    return f"MXNet cannot load a system library ({cause}). Install that library."


def is_instance(value: object, name: str) -> bool:
    """Whether `value` is of the class `mxnet.<name>`, without importing MXNet to find out."""
    kind: Any = sys.modules.get("mxnet")
    for part in name.split("."):
        kind = getattr(kind, part, None)
    return kind is not None and isinstance(value, kind)


def error_text(error: BaseException) -> str:
    """An engine error without its stack trace, source locations and time stamps."""
    text = str(error).split("Stack trace:")[0]
    text = re.sub(r"\[\d\d:\d\d:\d\d\] \S+:\d+: |Traceback \(most recent call last\):", "", text)
    text = re.sub(r'(?m)^\s*(File ".*|\[bt\].*)$|\w*Error: ', "", text)
    text = re.sub(r"(?s),? Possible Arguments:.*?(?=, in operator|$)", "", text)
    text = re.sub(r"Check failed: [^\n]*? ?: +(?=\S)", "", text)
    return as_clause(text)
