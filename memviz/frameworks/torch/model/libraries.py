"""Libraries that only some models need."""

import importlib
from typing import Any

from memviz.support.errors import MissingFrameworkError


def imported(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise MissingFrameworkError(
            f"This needs {package}, which cannot be imported ({error}). "
            f"Install it with `pip install {package}`."
        ) from None
