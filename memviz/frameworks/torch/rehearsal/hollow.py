"""Large weights that take no memory on the host, while a script builds or loads its model.

No value of theirs would reach the stand-in. So they are not drawn, cast or copied, and the pages
that anything else has filled are given back. A small model is left as it is.
"""

import ctypes
import mmap
import os
import re
import warnings
import zipfile
from functools import partial
from typing import Any

import torch
import wrapt
from torch.utils.weak import WeakIdKeyDictionary

from memviz.frameworks.script.frames import stack
from memviz.frameworks.torch.hooks import never_compiled
from memviz.frameworks.torch.storages import is_plain
from memviz.support.units import MIB

_MOST_REAL_WEIGHTS, _MOST_READ_BYTES = 128 << 20, 1024 * MIB
_BUILDS = re.compile(
    r"(nn/(init|parameter)|core_model_loading|model_loading_utils)\.py "
    r"| (_apply|from_pretrained|load_state_dict|reset_parameters|_?init_weights)$"
)
"""The file and the function of a call on the stack."""


class HollowWeights:
    def __init__(self) -> None:
        self._declared, self._weights = 0, WeakIdKeyDictionary()
        self._library: Any = None
        self._advise = ctypes.CDLL(None).madvise
        torch.nn.modules.module.register_module_parameter_registration_hook(self._declare)
        wrapt.wrap_function_wrapper(torch, "load", _mapped)

    def runs_on_host(self, module: Any) -> bool:
        """Whether this layer is about to compute with hollow weights."""
        own = module._parameters.values() if self._weights else ()
        is_fetched = hasattr(module, "_hf_hook") or hasattr(module, "_diffusers_hook")
        return not is_fetched and any(
            e is not None and e.is_cpu and e in self._weights for e in own
        )

    def _declare(self, _module: Any, _name: str, weight: Any) -> None:
        if (
            torch.nn.parameter.is_lazy(weight)
            or not is_plain(weight)
            or type(weight) is not torch.nn.Parameter
        ):
            return
        self._declared += weight.numel() * (not weight.is_cuda)
        if self._declared > _MOST_REAL_WEIGHTS:
            self._library = self._library or self._override()
            self._give_back()
            if _is_large(weight):
                self._weights[weight] = None

    def _give_back(self) -> None:
        for weight in filter(_is_large, list(self._weights)):
            storage = weight.untyped_storage()
            start = storage.data_ptr() + -storage.data_ptr() % mmap.PAGESIZE
            size = (storage.data_ptr() + storage.nbytes() - start) // mmap.PAGESIZE * mmap.PAGESIZE
            self._advise(ctypes.c_void_p(start), ctypes.c_size_t(max(size, 0)), mmap.MADV_DONTNEED)

    def _override(self) -> Any:
        library, aten = torch.library.Library("aten", "IMPL"), torch.ops.aten
        with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
            for each in (aten.normal_, aten.uniform_, aten.copy_, aten.cat):
                run = partial(self._run, each, torch.library.get_kernel(each.default, "CPU"))
                library.impl(each.default, run, "CPU", with_keyset=True, allow_override=True)
        wrapt.wrap_function_wrapper(torch.nn.init, "_no_grad_trunc_normal_", _unless_large)
        return library

    @never_compiled
    def _run(
        self, operator: Any, kernel: Any, keys: Any, first: Any, *args: Any, **kwargs: Any
    ) -> Any:
        is_joined = operator is torch.ops.aten.cat
        if not (_is_large(first[0] if is_joined else first) and _is_building()):
            return kernel.call_boxed(keys, first, *_with_a_tensor(operator, args), **kwargs)
        if is_joined:
            whole = torch.cat([each.to("meta") for each in first], *args, **kwargs)
            return torch.empty_like(whole, device="cpu")
        return first


def _with_a_tensor(operator: Any, args: Any) -> Any:
    """The number in `x / 2` is copied as a tensor, which reaches Python as the number again."""
    if operator is not torch.ops.aten.copy_ or torch.is_tensor(args[0]):
        return args
    widest = {float: torch.float64, complex: torch.complex128}.get(type(args[0]))
    return torch.tensor(args[0], dtype=widest, device="cpu"), *args[1:]


def _is_large(tensor: Any) -> bool:
    """Too large to have values on the stand-in."""
    return bool(
        tensor.is_cpu and tensor.is_floating_point() and is_plain(tensor) and tensor.nbytes > MIB
    )


def _is_building() -> bool:
    for frame in stack():
        code = frame.f_code
        is_of_a_module = code.co_name == "__init__" and _is_of_a_module(frame)
        if is_of_a_module or _BUILDS.search(f"{code.co_filename} {code.co_name}"):
            return True
    return False


def _is_of_a_module(frame: Any) -> bool:
    owner = frame.f_globals.get(frame.f_code.co_qualname.partition(".")[0])
    return isinstance(owner, type) and issubclass(owner, torch.nn.Module)


def _unless_large(draw: Any, _: Any, args: Any, kwargs: Any) -> Any:
    return args[0] if _is_large(args[0]) else draw(*args, **kwargs)


def _mapped(load: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """A large checkpoint is mapped, and so read only where the host looks at it."""
    path = args[0] if args else kwargs.get("f")
    is_file = isinstance(path, str | os.PathLike) and os.path.isfile(path)
    if is_file and os.path.getsize(path) > _MOST_READ_BYTES and zipfile.is_zipfile(path):
        kwargs = kwargs | {"mmap": True}
    return load(*args, **kwargs)
