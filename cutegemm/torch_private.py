"""Every private name of torch's that cutegemm uses, so that a new torch breaks one file at most.

A name is looked up when it is first used. Some exist only in a build with CUDA, and others would
import Dynamo or Inductor, which takes seconds.
"""

import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

NAMES = {
    # An eager call. The public wrappers of these cost more than a launch.
    "allocate_on_gpu": "torch._C._dynamo.guards:_empty_strided_cuda",
    "current_gpu": "torch._C:_cuda_getDevice",
    "current_stream": "torch._C:_cuda_getCurrentRawStream",
    "dispatch_keys": "torch._C:_dispatch_keys",
    "is_any_autocast_enabled": "torch._C:_is_any_autocast_enabled",
    "is_jit_tracing": "torch._C:_is_tracing",
    "is_transforming": "torch._C:_are_functorch_transforms_active",
    "count_dispatch_modes": "torch._C:_len_torch_dispatch_stack",
    # The dispatcher
    "DispatchKey": "torch._C:DispatchKey",
    "DispatchKeySet": "torch._C:DispatchKeySet",
    "list_ops": "torch._C:_dispatch_get_all_op_names",
    "AFTER_AUTOGRAD": "torch._C:_after_autograd_keyset",
    "any_requires_grad": "torch._C:_any_requires_grad",
    "below_autograd": "torch._C:_AutoDispatchBelowAutograd",
    "without_autocast": "torch._C:_DisableAutocast",
    "SavingMode": "torch.utils.checkpoint:_CachingTorchDispatchMode",
    "RecomputingMode": "torch.utils.checkpoint:_CachedTorchDispatchMode",
    # Tensor subclasses
    "make_wrapper_subclass": "torch:Tensor._make_wrapper_subclass",
    "without_subclass_functions": "torch._C:DisableTorchFunctionSubclass",
    "AsyncCollectiveTensor": "torch.distributed._functional_collectives:AsyncCollectiveTensor",
    # Copy-on-write
    "is_copy_on_write": "torch._C:_is_cow_tensor",
    "lazy_clone": "torch:_lazy_clone",
    # Dynamo
    "cached_backends": "torch._dynamo.eval_frame:cached_backends",
    "register_backend": "torch._dynamo:register_backend",
    "install_guard": "torch._dynamo.guards:install_guard",
    "GlobalStateSource": "torch._dynamo.source:GlobalStateSource",
    "maybe_mark_dynamic": "torch._dynamo:maybe_mark_dynamic",
    "dynamo_counters": "torch._dynamo.utils:counters",
    "with_symbolic_sizes": "torch._dispatch.python:enable_python_dispatcher",
    "assume": "torch:_check",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "detect_fake_mode": "torch._guards:detect_fake_mode",
    "without_fake_mode": "torch._subclasses.fake_tensor:unset_fake_temporarily",
    # AOTAutograd and Inductor
    "FunctionalTensorMode": "torch._subclasses.functional_tensor:FunctionalTensorMode",
    "autograd_config": "torch._functorch.config",
    "make_boxed_func": "torch._functorch.aot_autograd:make_boxed_func",
    "inductor_config": "torch._inductor.config",
    "list_inductor_options": "torch._inductor:list_options",
    "InductorWrapper": "torch:_TorchCompileInductorWrapper",
    "compile_fx": "torch._inductor.compile_fx:compile_fx",
    "compile_fx_inner": "torch._inductor.compile_fx:compile_fx_inner",
    "CustomGraphPass": "torch._inductor.custom_graph_pass:CustomGraphPass",
    "hash_files": "torch._inductor.custom_graph_pass:get_hash_for_files",
    "force_stride_order": "torch._inductor.inductor_prims:force_stride_order",
    "sort_topologically": "torch._inductor.pattern_matcher:stable_topological_sort",
    "reset_cudagraph_trees": "torch._inductor.cudagraph_trees:reset_cudagraph_trees",
    # Operators
    "flash_attention": "torch:ops.aten._scaled_dot_product_flash_attention",
    "grouped_mm": "torch:ops.aten._grouped_mm",
    "int4pack_mm": "torch:_weight_int4pack_mm",
    "to_int4pack": "torch:_convert_weight_to_int4pack",
    "int_mm": "torch:ops.aten._int_mm",
    "scaled_mm": "torch:ops.aten._scaled_mm",
    "to_copy": "torch:ops.aten._to_copy",
    "unsafe_view": "torch:ops.aten._unsafe_view",
}


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = globals()[name] = pkgutil.resolve_name(NAMES[name])
    return found


def is_forward_ad_on() -> bool:
    return forward_ad._current_level >= 0


def version_of(tensor: torch.Tensor) -> int | None:
    """Return how many writes autograd has counted. It counts none for an inference tensor."""
    return None if tensor.is_inference() else tensor._version


def without_memory(tensor: Any) -> torch.Tensor:
    """Return an alias of a tensor or a DTensor that shares its version, and keeps no memory."""
    alias = tensor.detach()
    if hasattr(alias, "_local_tensor"):
        alias._local_tensor = None
    else:
        alias.data = alias.new_empty(0)
    return alias


def guard_on(tensors: list[torch.Tensor]) -> Callable[..., bool]:
    """Return a function that says whether other tensors differ from these in memory alone."""
    sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def symbolic_size(shape_env: Any, example: int, name: str) -> Any:
    """Make a size of any value, which is traced as `example`. An example of 1 stays an int."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    symbol = shape_env.create_symbol(example, ConstantSource(name), DimDynamic.DYNAMIC)
    return shape_env.create_symintnode(symbol, hint=example)


def describe_symbol(size: Any, symbol: Any) -> tuple[Any, Any, int | None]:
    """Return the bounds of one of a size's symbols, and its value in the traced call if known."""
    shape_env = size.node.shape_env
    bounds, example = shape_env.var_to_range[symbol], shape_env.backed_var_to_val.get(symbol)
    return bounds.lower, bounds.upper, example and int(example)


def writes_an_argument(operator: Any) -> bool:
    return operator._schema.is_mutable


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased


def direct_apply(function: type[torch.autograd.Function]) -> Callable:
    """Return `function.apply` without its Python wrapper, which serves only torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def boxed(function: Any) -> Any:
    """Mark a compiled graph that takes its inputs as one list."""
    function._boxed_call = True
    return function


def untraced(function: Callable) -> Callable:
    """Keep Dynamo out of a function and all that it calls, should it run after a graph break.

    Unlike `torch.compiler.disable`, this neither imports Dynamo nor costs anything a call.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def constant_to_dynamo(function: Any) -> Any:
    """As `torch.compiler.assume_constant_result`, less its import of Dynamo."""
    function._dynamo_marked_constant = True
    return function


def while_compiling(action: Callable, argument: Any) -> None:
    """Have Dynamo call `action` as it traces this call. `traced_argument` finds the argument."""
    from torch._dynamo.comptime import comptime

    comptime(action)


def traced_argument(context: Any) -> Any:
    """Return Dynamo's variable for the argument of `while_compiling`."""
    return context.get_local("argument")._i_will_not_complain_if_bc_breaks_VariableTracker()
