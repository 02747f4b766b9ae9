"""Holds every private name of torch's that kernelkiln uses. Check this file when a release of torch breaks something.

It imports on CPU and CUDA builds, and loads none of torch's compilers. What a launch or an exported call needs is
bound directly, since a Python function around it would add to each call's host time.
"""

import collections
import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.utils import _python_dispatch, _pytree

_torch: Any = torch

# Global settings. The public TF32 properties cover only some keys, and the public setter of deterministic mode
# imports Inductor. The default tensor type's device and the print options have no public getter.
get_fp32_precision, set_fp32_precision = _torch._C._get_fp32_precision_getter, _torch._C._set_fp32_precision_setter
get_cudnn_tf32, set_cudnn_tf32 = _torch._C._get_cudnn_allow_tf32, _torch._C._set_cudnn_allow_tf32
get_cublas_tf32 = _torch._C._get_cublas_allow_tf32
set_deterministic = _torch._C._set_deterministic_algorithms
INDUCTOR_DETERMINISTIC = "torch._inductor.config.deterministic"
default_tensor_device = _torch._C._get_default_device
PRINT_OPTIONS = vars(_torch._tensor_str.PRINT_OPTS)


@contextlib.contextmanager
def swapped_default_device(saved: dict[str, Any]) -> Iterator[None]:
    """Swaps in the default device in `saved`, and restores the stack of function modes, which has no public API."""
    from torch.utils import _device

    holder = _torch._GLOBAL_DEVICE_CONTEXT
    modes, current = _torch.overrides._get_current_function_mode_stack(), _device.CURRENT_DEVICE
    before, holder.device_context = getattr(holder, "device_context", None), None
    try:
        if saved.get("value"):
            torch.set_default_device(saved["value"])
        yield
    finally:
        saved["value"] = holder.device_context and holder.device_context.device
        while _torch._C._len_torch_function_stack():
            _torch.overrides._pop_mode()
        for mode in modes:
            _torch.overrides._push_mode(mode)
        holder.device_context, _device.CURRENT_DEVICE = before, current


def snapshot_queued_seeds() -> Callable[[], None]:
    """Gives a function that restores the seeds that torch queues until CUDA starts. The public getter starts CUDA."""
    cuda = _torch.cuda

    def queued_states() -> list[Any]:
        return [entry for entry in cuda._queued_calls if "set_rng_state" in getattr(entry[0], "__qualname__", "")]

    seeds, states = dict(vars(cuda._lazy_seed_tracker)), queued_states()

    def restore() -> None:
        vars(cuda._lazy_seed_tracker).update(seeds)
        if cuda.is_initialized():  # the code started CUDA, and its seed may have replaced the caller's in the queue
            cuda.seed_all()
            for call, _ in (*states, *filter(None, cuda._lazy_seed_tracker.get_calls())):
                call()
        else:
            for entry in queued_states()[len(states) :]:
                cuda._queued_calls.remove(entry)

    return restore


# One-file exports hold a copy of all that is above this line.

Function = TypeVar("Function", bound=Callable[..., object])


def _cuda_function(name: str) -> Any:
    """Binds a function that only CUDA builds have. On other builds, calling it raises torch's AttributeError."""
    return getattr(torch._C, name, lambda *arguments: getattr(torch._C, name)(*arguments))


# CUDA. The public functions build objects and check their arguments in Python, which costs more than a launch, and
# a kernel's code could patch what they call under the timer. No public function spins the GPU.
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_raw_stream: Callable[[int], int] = _cuda_function("_cuda_getCurrentRawStream")
is_capturing: Callable[[], bool] = _cuda_function("_cuda_isCurrentStreamCapturing")
synchronize: Callable[[], None] = _cuda_function("_cuda_synchronize")
cuda_event = _torch._C._CudaEventBase
spin_cycles: Callable[[int], None] = torch.cuda._sleep
# This is what Inductor's code allocates with. It takes a shape, strides and a dtype, and skips the dispatcher.
empty_on_the_current_gpu: Callable[..., torch.Tensor] = _torch._C._dynamo.guards._empty_strided_cuda
NO_CUDA_FUNCTION = "'torch._C' has no attribute '_cuda"

# The modes that a call runs under. Only jit tracing has a public test, which is a Python function.
any_autocast_enabled = torch._C._is_any_autocast_enabled
functorch_active = torch._C._are_functorch_transforms_active
dispatch_mode_count = torch._C._len_torch_dispatch_stack
any_requires_grad = torch._C._any_requires_grad
is_jit_tracing = torch._C._is_tracing
FORWARD_AD_LEVEL = "_current_level"  # an attribute of torch.autograd.forward_ad, which is -1 outside forward mode

# A module's own tables, for getattr, which Dynamo can trace. The public iterators are Python generators that skip
# None and repeats, and nothing public lists the hooks.
CHILDREN, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
NON_PERSISTENT_BUFFERS = "_non_persistent_buffers_set"
COMPILED_MODULE = "_orig_mod"  # the child in which the result of torch.compile holds the module that it was given
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

# These have no public counterpart.
TorchDispatchMode = _python_dispatch.TorchDispatchMode
without_dispatch_modes = _python_dispatch._disable_current_modes
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
OpOverload = torch._ops.OpOverload
TO_COPY = torch.ops.aten._to_copy.default
PRIVATE_COPY_OPERATORS = CAST_NAME, UNSAFE_VIEW_NAME = "_to_copy", "_unsafe_view"
PRIVATE_ROW_OPERATORS = (
    "_softmax",
    "_log_softmax",
    "_softmax_backward_data",
    "_log_softmax_backward_data",
    "_fused_rms_norm",
)
TRACED_GRAD_SWITCH = torch._C._set_grad_enabled  # what a traced graph calls in place of torch.no_grad()
write_count, is_view = operator.attrgetter("_version"), torch.Tensor._is_view
SCALED_MATMULS = (torch.ops.aten._scaled_mm.default, torch.ops.aten._scaled_mm, torch._scaled_mm)
GROUPED_MATMULS = (torch.ops.aten._grouped_mm.default, torch.ops.aten._grouped_mm, torch._grouped_mm)
demangle = torch._C._demangle
copy_each = torch._foreach_copy_
FakeTensor, FakeTensorMode = _torch._subclasses.FakeTensor, _torch._subclasses.FakeTensorMode
detect_fake_mode = _torch._guards.detect_fake_mode


# What a function mode sees of `torch.no_grad()` and of a version counter.
SET_GRAD_MODE, WRITE_COUNT = "_set_grad_enabled", "_version"


# Inside this context manager autocast is off on every device. It takes a tenth of the public one's time.
autocast_suspended = torch._C._DisableAutocast


def symbolic_size(example: int) -> tuple[Any, Any]:
    """Gives a fake mode whose `shape_env` records guards, and a symbolic size of that environment."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    shapes, source = ShapeEnv(specialize_zero_one=False), ConstantSource("size")
    symbol = shapes.create_symbol(example, source, DimDynamic.DYNAMIC)
    mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
    return mode, shapes.create_symintnode(symbol, hint=example, source=source)


def fake_mode_without_addresses() -> Any:
    """Gives a fake mode whose tensors raise in `data_ptr`, so that no kernel is launched on a null pointer."""
    from torch._functorch import config

    with config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        return FakeTensorMode(allow_non_fake_inputs=True)


def function_name(func: Any) -> str:
    """Names what a function mode was given. Reading a tensor's attribute comes as its descriptor's `__get__`."""
    return getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", "")


def layout_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Gives Dynamo's test, in C++, of whether its arguments have these types, dtypes, devices, shapes and strides.

    The test also fails for another `requires_grad`, under some modes, and for one tensor that is given twice.
    """
    guards = _torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guards.check  # type: ignore[no-any-return]


def pytree_definition(kind: type) -> Any:
    """Gives the functions by which torch's pytrees flatten and rebuild a class of container, or None if it is none."""
    registered: Any = collections.namedtuple if _pytree.is_namedtuple_class(kind) else kind
    return _pytree.SUPPORTED_NODES.get(registered)


def cuda_autocast_operators() -> list[str]:
    """Names the operators whose arguments autocast casts on a GPU, as `aten::NAME.OVERLOAD`."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return [name for name in torch._C._dispatch_get_all_op_names() if has_kernel(name, "AutocastCUDA")]


# This is the autocast key of a device that kernelkiln never runs on, so it is free for imitating CUDA's.
SPARE_AUTOCAST_KEY = "AutocastIPU"


@contextlib.contextmanager
def spare_autocast(enabled: bool) -> Iterator[None]:
    """Makes operators on any device pass, or not pass, through SPARE_AUTOCAST_KEY."""
    key = getattr(torch._C.DispatchKey, SPARE_AUTOCAST_KEY)
    with torch._C._IncludeDispatchKeyGuard(key), torch._C._SetExcludeDispatchKeyGuard(key, not enabled):
        yield


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether a tensor is inside a vmap, old or new."""
    return bool(_torch._C._functorch.is_legacy_batchedtensor(tensor) or _torch._C._functorch.is_batchedtensor(tensor))


def named_arguments(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """Names the arguments that a dispatch mode got by the operator's schema, with the defaults of those left out."""
    defaults = {argument.name: argument.default_value for argument in func._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs or {})


def written_arguments(func: Any) -> list[str]:
    return [given.name for given in func._schema.arguments if given.alias_info and given.alias_info.is_write]


def returns_alias(func: Any) -> bool:
    return any(returned.alias_info for returned in func._schema.returns)


def dispatch_keys(device: torch.device) -> Any:
    """Gives the keys with which an operator's `redispatch` goes straight to its kernel for this device."""
    return torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, device.type.upper()))


def include_autograd_keys(stack: contextlib.ExitStack) -> None:
    """Until `stack` closes, undoes the exclusions that an operator runs under, which `enable_grad` leaves in place."""
    keys = torch._C.DispatchKey
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
        stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))


def map_tensors(module: torch.nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Replaces each parameter and buffer. The public `to` cannot treat them differently."""
    module._apply(convert)


class WeightWatcher(torch.nn.Module):
    """Tells its subclass before weights are moved, cast or loaded. torch has no hook for the first two."""

    _kiln_before_new_weights: Callable[..., None]

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._kiln_before_new_weights()
        return super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._kiln_before_new_weights()
        super()._load_from_state_dict(*args, **kwargs)


def trace_readers() -> tuple[Any, tuple[Any, ...]]:
    """Gives the C functions that list a trace's events and read one. The public `events()` is Python, and patchable."""
    event = _torch._C._autograd._KinetoEvent
    readers = (event.device_type, event.is_user_annotation, event.start_ns, event.duration_ns, event.name)
    return _torch._C._autograd._ProfilerResult.events, readers


def constant_when_traced(function: Function) -> Function:
    """Does what `torch.compiler.assume_constant_result` does, without its import, which takes over a second."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def preload_compiler() -> None:
    """Imports the slow parts of torch.compile, without starting CUDA, and has Inductor compile in this process.

    Its pool of processes takes longer to start than a few kernels take to compile. Autotuning still uses threads.
    """
    import torch._dynamo
    import torch._inductor.config

    torch._inductor.config.compile_threads = 1


def compile_in_processes() -> None:
    """Lets Inductor use its pool of processes, as it does by default."""
    from torch._inductor import config

    config.compile_threads = config.decide_compile_threads()


def trace_without_source_files() -> None:
    """Has Dynamo tell functions apart by their file's path. It would hash the file, and fail if it may not read it."""
    from torch._dynamo import pgo

    pgo._hash_containing_file = str  # type: ignore[assignment]


def give_triton_kernels_one_name() -> None:
    """Leaves a kernel's place in its graph out of its source, so that Triton's cache finds it in another graph."""
    from torch._inductor import config

    config.triton.unique_kernel_names = False


def keep_compiled_backward_buffers() -> None:
    """Stops a compiled backward from reusing the memory of what its forward saved. torch.compile has no such option."""
    from torch._functorch import config

    config.donated_buffer = False


def reuse_compiled_backward_buffers() -> None:
    """Lets a compiled backward reuse that memory again, as it does by default."""
    from torch._functorch import config

    config.donated_buffer = True


def skip_loading_extensions(cpp_extension: Any) -> None:
    """Has torch.utils.cpp_extension only build. Each of its public functions goes on to load the library."""
    cpp_extension._import_module_from_library = lambda *_: None


# Whole models. The first is where `nn.Module.compile` puts its function, and the second is what that stands for.
COMPILED_CALL, EAGER_CALL = "_compiled_call_impl", "_call_impl"
# Dynamo's graphs hold these checks and logging calls, and the C function behind `torch.nn.functional.pad`.
ASSERTIONS = ("_check", "_assert_scalar", "_check_is_size", "_log_api_usage_once")
TRACED_PAD = _torch._C._nn.pad


def compile_with_inductor(graph: Any, example_inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Does what torch.compile's own backend does with a graph."""
    from torch._inductor import compile_fx

    return compile_fx.compile_fx(graph, list(example_inputs), config_patches=dict(options))


def mark_static_input(placeholder: Any) -> None:
    """Lets a CUDA graph use an input of a Dynamo graph in place. It is recorded again if the address changes."""
    placeholder.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded"} | placeholder.meta.get(
        "tensor_dict", {}
    )


@contextlib.contextmanager
def tracing_all_sizes(max_graphs: int) -> Iterator[None]:
    """Has Dynamo keep floats as constants, and give each dynamic dimension a symbol though another has its value."""
    from torch._dynamo import config
    from torch.fx.experimental import _config as shapes

    with config.patch(specialize_float=True, recompile_limit=max_graphs), shapes.patch(use_duck_shape=False):  # type: ignore[attr-defined]
        yield


def graph_break_reasons() -> list[str]:
    """Gives Dynamo's message for each kind of graph break in this process."""
    from torch._dynamo.utils import counters

    return list(counters["graph_break"])
