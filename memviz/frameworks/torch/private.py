"""The names of PyTorch's that it does not promise to keep, so that a new release breaks one file.

Exported code has a few of its own, since it must run without memviz.
"""

import inspect
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import wrapt
from torch import _C
from torch._C._profiler import _EventType
from torch._library import custom_ops
from torch._subclasses import fake_tensor
from torch.utils import _python_dispatch, _pytree

pytree = _pytree

COMPILER = "torch._dynamo"
"""An optimizer imports it, which takes as long as PyTorch itself."""

# Dispatch.
TorchDispatchMode = _python_dispatch.TorchDispatchMode
current_mode = _python_dispatch._get_current_dispatch_mode
current_modes = _python_dispatch._get_current_dispatch_mode_stack
without_current_mode = _python_dispatch._pop_mode_temporarily
without_modes = _python_dispatch._disable_current_modes
without_dispatch = _C._DisableTorchDispatch
without_torch_function = _C.DisableTorchFunction
with_torch_function = _C._EnableTorchFunction
without_autocast = _C._DisableAutocast
counting_versions = partial(_C._SetExcludeDispatchKeyGuard, _C.DispatchKey.ADInplaceOrView, False)
operator_names = _C._dispatch_get_all_op_names
has_kernel = _C._dispatch_has_kernel_for_dispatch_key
scoped_library = torch.library._scoped_library
CUSTOM_OPERATORS = custom_ops.OPDEFS

function_modes = torch.overrides._get_current_function_mode_stack
push_function_mode = torch.overrides._push_mode
pop_function_mode = torch.overrides._pop_mode

# Tensors and storages.
FakeTensor = fake_tensor.FakeTensor
FakeTensorMode = fake_tensor.FakeTensorMode
without_fake_mode = fake_tensor.unset_fake_temporarily
FAKE_LOG = fake_tensor.log
NeedsAValue = fake_tensor.DataDependentOutputException
NeedsValuesForAShape = fake_tensor.DynamicOutputShapeException
HasNoFakeKernel = fake_tensor.UnsupportedOperatorException
TensorBase = _C.TensorBase
storage_address = _C._storage_address
storage_use_count = _C._storage_Use_Count
is_dense = torch._prims_common.is_non_overlapping_and_dense_or_false
suggest_memory_format = torch._prims_common.suggest_memory_format
is_functorch_wrapped = _C._functorch.is_functorch_wrapped_tensor
current_transform = _C._functorch.peek_interpreter_stack
pack_sequences = torch._pack_padded_sequence

# Autograd.
next_node_number = torch.autograd._get_sequence_nr
current_backward = _C._current_graph_task_id
backward_keeps_graph = _C._autograd._get_current_graph_task_keep_graph
after_backward = torch.autograd.Variable._execution_engine.queue_callback
set_versions = _C._autograd._unsafe_set_version_counter
saving_hooks_are_allowed = _C._autograd._saved_tensors_hooks_is_enabled
top_saving_hooks = _C._autograd._top_saved_tensors_default_hooks
pop_saving_hooks = _C._autograd._pop_saved_tensors_default_hooks
push_saving_hooks = _C._autograd._push_saved_tensors_default_hooks
HOOKED_STEP = torch.optim.Optimizer.profile_hook_step(print).__code__
"""The code that runs an optimizer's hooks around its step."""
HOOKS_WITH_KEYWORDS = torch.nn.modules.module._global_forward_hooks_with_kwargs

# The choice of kernels.
convolution_backend = _C._select_conv_backend
attention_choice = torch._fused_sdp_choice
set_deterministic = _C._set_deterministic_algorithms
has_avx512_bfloat16 = torch.cpu._is_avx512_bf16_supported
KERNEL_SETTINGS = [
    *(
        (getattr(_C, f"_get_{flag}"), getattr(_C, f"_set_{flag}"))
        for flag in ("mkldnn_enabled", "cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic")
    ),
    *(
        (
            partial(_C._get_fp32_precision_getter, *kernel),
            partial(_C._set_fp32_precision_setter, *kernel),
        )
        for kernel in (("cuda", "matmul"), ("cuda", "conv"), ("mkldnn", "matmul"))
    ),
]
"""Each as a getter and a setter."""

# Counting memory.
EventType = _EventType
record_memory_history = torch.cuda.memory._record_memory_history
memory_snapshot = torch.cuda.memory._snapshot
note_allocations = torch.cuda.memory._set_memory_metadata
when_cuda_starts = torch.cuda._lazy_call
ResetsPeak = _C, "_cuda_resetPeakMemoryStats"
StartsProfiler = torch.autograd.profiler, "_prepare_profiler"
stop_profiler = _C._autograd._disable_profiler


def start_profiler() -> None:
    """Of the CPU's memory alone, by asking for a kind of call that never happens.

    A call that it followed, and that outlasted it, would write to freed memory as it ended.
    """
    config = torch.autograd.profiler.profile(profile_memory=True).config()
    cpu = {_C._profiler.ProfilerActivity.CPU}
    with patch.dict(os.environ, KINETO_LOG_LEVEL="6"):  # or it prints at every start and stop
        _C._autograd._prepare_profiler(config, cpu)
    _C._autograd._enable_profiler(config, cpu, {_C._profiler.RecordScope.STATIC_RUNTIME_MODEL})


def on_out_of_memory(observer: Callable[[int, int, int, int], object]) -> None:
    """It is given the card's number, the request, and the card's size and free bytes."""
    _C._cuda_attach_out_of_memory_observer(observer)


def cuda_memory_stats(device: int = 0) -> Any:
    return _C._cuda_memoryStats(device)


def reset_cuda_peak() -> None:
    _C._cuda_resetPeakMemoryStats(0)


def posing_as_fake_tensor(kind: type) -> AbstractContextManager[object]:
    """Where libraries look that class up, to ask whether a tensor has values."""
    return patch.object(torch._subclasses, "FakeTensor", kind)


def with_fake_foreach() -> AbstractContextManager[object]:
    """Optimizers then give a fake weight the foreach kernels that a real one gets."""
    from torch.optim import optimizer

    kinds = [*optimizer._foreach_supported_types, FakeTensor]
    return patch.object(optimizer, "_foreach_supported_types", kinds)


def hide_from_compiler(function: Callable[..., Any]) -> None:
    """With all that it calls."""
    from torch._dynamo import eval_frame
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    strategy = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)


def compiler_is_off() -> bool:
    from torch._dynamo import eval_frame

    return bool(eval_frame._stance.stance == "force_eager")


def has_compiled() -> bool:
    """Whether `torch.compile` has been at work in this process."""
    from torch._dynamo.utils import counters

    return bool(counters["frames"]["total"] or counters["stats"]["unique_graphs"])


def is_compiled(thing: Any) -> bool:
    """A module or a function. `torch.compiler.disable` wraps them in the same way."""
    calls = getattr(thing, "forward", thing), getattr(thing, "_compiled_call_impl", None)
    wrapped = (each for each in calls if hasattr(each, "_torchdynamo_orig_callable"))
    return any(not getattr(each, "_torchdynamo_disable", False) for each in wrapped)


def with_fake_process_groups() -> None:
    """From now on a group has no other ranks behind it, and its collectives send nothing."""
    from torch.distributed import distributed_c10d as groups
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def made(make: Any, _: Any, args: Any, kwargs: Any) -> Any:
        given = inspect.signature(make).bind(*args, **kwargs).arguments
        return make(**given | {"backend": groups.Backend("fake"), "device_id": None})

    def met(_address: str, rank: int = -1, size: int = -1, **_: Any) -> Any:
        yield FakeStore(), max(rank, 0), size if size > 0 else int(os.getenv("WORLD_SIZE", "1"))

    groups.rendezvous = met
    wrapt.wrap_function_wrapper(groups, "_new_process_group_helper", made)


def share_fsdp_state(original: Any, twin: Any) -> None:
    """So that FSDP's methods work on the twin too. It finds its state by a module's identity."""
    from torch.distributed._composable_state import _insert_module_state

    _insert_module_state(twin, original._get_fsdp_state())


class FakeMaker:
    """Makes fake tensors from meta ones, as their class does but five times as fast."""

    def __init__(self, mode: Any) -> None:
        self._mode, self._states = mode, dict[Any, tuple[Any, dict[str, Any]]]()

    def __call__(self, blank: Any, device: Any) -> Any:
        if (known := self._states.get(device)) is None:
            first = FakeTensor(self._mode, blank, device)
            self._states[device] = first.fake_device, dict(vars(first))
            return first
        made = torch.Tensor._make_subclass(
            FakeTensor, blank, False, dispatch_device=True, device_for_backend_keys=known[0]
        )
        if self._mode._allow_unsafe_data_ptr_access:
            _C._set_warn_deprecated_on_mutable_data_ptr(made)
        else:
            _C._set_throw_on_mutable_data_ptr(made)
        made.__dict__.update(known[1])
        return made


def as_parameter(tensor: Any, learns: bool) -> Any:
    """A fake one is only marked. `Parameter` would detach it first, through the fake mode."""
    if type(tensor) is not FakeTensor or not tensor.is_floating_point():
        return torch.nn.Parameter(tensor, learns)
    tensor._is_param = True
    return tensor
