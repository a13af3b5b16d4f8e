"""Libraries that only some models need."""

import importlib
import sys
from typing import Any

from memviz.support.errors import MissingFrameworkError

TRANSFORMERS = "transformers.modeling_utils"
"""What every model of that library imports."""


def imported(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise MissingFrameworkError(
            f"This needs {package}, which cannot be imported ({error}). "
            f"Install it with `pip install {package}`."
        ) from None


def register_again(root: Any) -> None:
    """transformers notes which hidden states a class gives when one is built, not unpickled."""
    known = getattr(sys.modules.get(TRANSFORMERS), "_CAN_RECORD_REGISTRY", None)
    for module in root.modules():
        if known is not None and (outputs := getattr(module, "_can_record_outputs", None)):
            known[module if type(known) is not dict else str(type(module))] = outputs
