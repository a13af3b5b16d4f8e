"""Hugging Face's packages, and a config from its hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from memviz.frameworks.torch.model.libraries import imported
from memviz.support.errors import MemvizError, ModelError
from memviz.support.files import read_json

BUILD_IT_YOURSELF = (
    'Build it yourself, under `torch.device("meta")`, and give that with its inputs.'
)
_GIVE_THE_CONFIG = "Give a folder with its config.json in place of the name."


def config_of(name: str) -> Any:
    """What follows the owner and the repository is a folder in it, as a pipeline has."""
    hub, parts = imported("huggingface_hub"), name.split("/")
    repository, folder = "/".join(parts[:2]), parts[2:]
    try:
        try:
            path = hub.hf_hub_download(repository, "/".join([*folder, "config.json"]))
        except hub.errors.RemoteEntryNotFoundError:
            path = hub.hf_hub_download(repository, "/".join([*folder, "model_index.json"]))
    except Exception as error:  # it has many kinds, and so has the network below it
        cause = f"cannot be reached ({first_line(error).partition('. ')[0]})"
        if isinstance(error, hub.errors.GatedRepoError):
            cause = "is gated, and no token here opens it"
        elif isinstance(error, hub.errors.RemoteEntryNotFoundError):
            cause = "has no config.json"
        raise ModelError(f"hf:{name} {cause}. {_GIVE_THE_CONFIG}") from None
    return read_json(path)


@contextmanager
def building(name: str) -> Iterator[None]:
    try:
        yield
    except MemvizError:
        raise
    except Exception as error:
        said = f"{type(error).__name__}: {first_line(error)}"
        raise ModelError(f"{name} cannot be built ({said}). {BUILD_IT_YOURSELF}") from error


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")[:200]
