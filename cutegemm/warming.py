"""`warm_up`: finds the kernels of a whole model by tracing it. ops/warm_up.py serves weights."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from cutegemm import torch_private
from cutegemm.ops import warm_up as of_weights
from cutegemm.ops.alignment import example as size_in_example
from cutegemm.ops.attention_call import AttentionCall
from cutegemm.ops.rehearsal import rehearse
from cutegemm.ops.sketch import ANY_SIZE, Sketch, list_kernels
from cutegemm.runtime.cache import fetch_kernels, load_kernels
from cutegemm.runtime.local import local_device
from cutegemm.runtime.workers import Progress
from cutegemm.twins import twin_of, with_own_code

Inputs = tuple[tuple, dict[str, Any]]  # positional, and by keyword
Sizes = Mapping[int, range]


def warm_up(*arguments: Any, **options: Any) -> int:
    """Compile, in parallel, every kernel that later calls can need, and count them.

    `warm_up(model, inputs, ...)` is `warm_up_model`, and `warm_up(weights, rows, ...)` is
    `cutegemm.ops.warm_up.warm_up`. Neither needs a GPU.
    """
    is_model = callable(arguments[0]) if arguments else "model" in options
    return (warm_up_model if is_model else of_weights.warm_up)(*arguments, **options)


def warm_up_model(
    model: Callable,
    inputs: Tensor | tuple | Mapping[str, Any],
    *,
    sizes: Sizes | None = None,
    backend: bool | Mapping[str, Any] = False,
    progress: bool = True,
) -> int:
    """Compile every kernel that a model can need, with its gradients' if a call would record them.

    Args:
        model: A module or a function, not compiled. It may be on the meta device.
        inputs: An example: one tensor, the positional arguments, or the keyword arguments.
        sizes: For each dimension of the inputs that varies, its values: `{1: range(1, 4097)}`. By
            default the first two have any size. A float tensor's last dimension never varies.
        backend: Whether the model will be compiled with `backend="cutegemm"`, or that call's
            `options`. The model is then run, as it is, so meta tensors are fastest.
        progress: Whether to show on standard error how many kernels are done.
    """
    if isinstance(inputs, Mapping):
        example: Inputs = (), dict(inputs)
    else:
        example = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}
    if not (tensors := _tensors(example)):
        raise TypeError("inputs holds no tensor: pass an example of the model's arguments")
    if sizes is None:
        sizes = {dim: ANY_SIZE for dim in (0, 1) if any(_varies(x, dim) for x in tensors)}
    _check_sizes(sizes, tensors)
    model = (
        twin_of(model) if isinstance(model, nn.Module) else model
    )  # it may keep what it is given
    if backend is False:
        calls = _eager_calls(model, example, sizes)
    else:
        calls = _compiled_calls(model, example, sizes, {} if backend is True else backend)
    specs = list_kernels(calls, local_device(tensors[0].device.index))
    with _progress_bar() if progress else contextlib.nullcontext() as show:
        fetch_kernels(specs, show)
    if tensors[0].is_cuda:  # loading starts the driver, and fetching does not
        load_kernels(specs)
    return len(specs)


def _check_sizes(sizes: Any, tensors: list[Tensor]) -> None:
    if not isinstance(sizes, Mapping) or not all(isinstance(x, range) for x in sizes.values()):
        raise TypeError(f"sizes is {sizes!r}: pass a range for a dimension, as {{1: range(1, 99)}}")
    for dim, values in sizes.items():
        if not (isinstance(dim, int) and any(_varies(x, dim) for x in tensors)):
            raise ValueError(f"sizes has {dim!r}, which is no dimension that an input can vary in")
        if not (values and 0 < values[0] <= values[-1]):
            raise ValueError(f"sizes has {values}: pass a rising range of positive sizes")


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in torch_private.tree_leaves(tree) if isinstance(x, Tensor)]


def _varies(x: Tensor, dim: int) -> bool:
    return 0 <= dim < x.dim() - x.is_floating_point()


def _resized(example: Inputs, lengths: Mapping[int, Any]) -> Inputs:
    """Make inputs of these lengths. One that differs from the first input's stays as it is."""
    tensors = _tensors(example)
    old = {dim: next(x.shape[dim] for x in tensors if _varies(x, dim)) for dim in lengths}

    def resized(x: Tensor) -> Tensor:
        sizes = enumerate(x.shape)
        shape = [lengths[i] if _varies(x, i) and old.get(i) == n else n for i, n in sizes]
        return torch.ones(shape, dtype=x.dtype, device=x.device).requires_grad_(x.requires_grad)

    return torch_private.tree_map_only(Tensor, resized, example)


def _traced_lengths(example: Inputs, sizes: Sizes) -> dict[int, int]:
    """Stay near the example, but avoid 1 and equal lengths, which a tracer takes to be fixed."""
    lengths: dict[int, int] = {}
    for dim, values in sizes.items():
        own = next(x.shape[dim] for x in _tensors(example) if _varies(x, dim))
        options = itertools.chain([own] * (own in values), values)
        lengths[dim] = next((n for n in options if n not in (1, *lengths.values())), values[-1])
    return lengths


def _eager_calls(model: Callable, example: Inputs, sizes: Sizes) -> set[Sketch]:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true

    symbols, lengths = ShapeEnv(), {}
    known: dict[Any, range] = {}
    for dim, hint in _traced_lengths(example, sizes).items():
        lengths[dim] = length = torch_private.symbolic_size(symbols, hint, f"size{dim}")
        known |= {length.node.expr: sizes[dim]} if isinstance(length, torch.SymInt) else {}
    fake = torch_private.FakeTensorMode(allow_non_fake_inputs=True, shape_env=symbols)
    in_this_thread = torch.autograd.set_multithreading_enabled(False)
    with in_this_thread, fake, torch_private.with_symbolic_sizes(), rehearse() as calls:
        inputs = _resized(example, lengths)
        outputs = [x for x in _tensors(model(*inputs[0], **inputs[1])) if x.requires_grad]
        weights = model.parameters() if isinstance(model, nn.Module) else ()
        if outputs and (leaves := [x for x in (*_tensors(inputs), *weights) if x.requires_grad]):
            seeds = [torch.ones_like(x) for x in outputs]
            torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)
    for dim, length in lengths.items():
        if len(sizes[dim]) > 1 and statically_known_true(length == size_in_example(length)):
            warnings.warn(
                f"the model reads dimension {dim} of its input as a number, so cutegemm has warmed "
                f"it up only for a size of {int(length)}",
                stacklevel=4,
            )
    # transformers makes a mask for a tracer, and leaves it out where it sees that none is needed.
    calls += [replace(x, attn_mask=None) for x in calls if isinstance(x, AttentionCall)]
    return {Sketch.of(call, known) for call in calls}


def _compiled_calls(model: Callable, example: Inputs, sizes: Sizes, options: Any) -> set[Sketch]:
    """Dynamo gives a size of 1 a graph of its own, so each way to have one is traced."""
    from cutegemm.backend.compiler import compile_graph
    from cutegemm.backend.options import Options

    if not isinstance(options, Mapping):
        raise TypeError(f"backend is {options!r}: pass True, False or torch.compile's options")
    Options(None, options)  # or Dynamo would wrap its error
    calls: set[Sketch] = set()

    def dry_run(module: torch.fx.GraphModule, inputs: list) -> Any:
        return compile_graph(module, inputs, None, {**options, "dry_run": True}, calls.update)

    def run(inputs: Inputs, bounds: list[tuple[Tensor, int, int, int]]) -> Any:
        for x, dim, low, high in bounds:
            torch_private.assume(x.shape[dim] >= low)
            torch_private.assume(x.shape[dim] <= high)
        return model(*inputs[0], **inputs[1])

    traced = _traced_lengths(example, sizes)
    for chosen in itertools.product(*({n, *[1] * (1 in sizes[dim])} for dim, n in traced.items())):
        inputs, bounds = _resized(example, dict(zip(traced, chosen, strict=True))), []
        for x, (dim, length) in itertools.product(
            _tensors(inputs), zip(traced, chosen, strict=True)
        ):
            if _varies(x, dim) and x.shape[dim] == length > 1:
                torch_private.maybe_mark_dynamic(x, dim)
                bounds.append((x, dim, sizes[dim][0], sizes[dim][-1]))
        torch.compile(with_own_code(run), backend=dry_run, dynamic=False)(inputs, bounds)
    return calls


@contextlib.contextmanager
def _progress_bar() -> Iterator[Progress]:
    """Draw a bar on a terminal, and write a line in a log, only if something is compiled."""
    from rich import console, progress

    columns = "cutegemm: compiling kernels", progress.BarColumn(), progress.MofNCompleteColumn()
    screen = console.Console(stderr=True)
    bar = progress.Progress(*columns, progress.TimeElapsedColumn(), console=screen)
    task = bar.add_task("")
    with contextlib.ExitStack() as stack:

        def show(done: int, total: int) -> None:
            if not bar.live.is_started:
                stack.enter_context(bar)
            bar.update(task, completed=done, total=total)

        yield show
