"""Turns a user's activation into its traced code, which is what an op takes.

The code holds the values that the function read as it was traced. A call has to use those that it
reads now, so the function is traced again unless they are known to be the same.
"""

import dis
import functools
import inspect
import threading
from collections.abc import Callable, Hashable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from cutegemm import torch_private
from cutegemm.ops.activations import ADVICE

CONSTANTS = (type(None), bool, int, float, str, bytes)
PURE_MODULES = ("cutlass", "math", "operator", "_operator")  # none reads the program's state
PURE_BUILTINS = ("abs", "enumerate", "float", "int", "len", "max", "min", "range", "sum", "zip")
MAX_REMEMBERED = 256

_LOCK = threading.RLock()  # the DSL rewrites a `@cute.jit` function when it is first called
_codes: dict[Hashable, str] = {}  # by `_snapshot`


def as_text(activation: Any, derivative: Any = None) -> str | None:
    """Return a built-in activation's name, or a user's traced code with any derivative's."""
    if derivative is not None:
        if not (callable(activation) and callable(derivative)):
            raise TypeError(
                "derivative is for a DSL activation: pass two functions, or leave it out"
            )
        return f"{as_text(activation)}\n{as_text(derivative)}"
    if activation is None or isinstance(activation, str):
        return activation
    if torch.compiler.is_dynamo_compiling():
        for _ in range(1):  # Dynamo cannot resume in a loop, so after a graph break all is eager
            torch_private.while_compiling(_guard, activation)
    return _code_of(activation)


@torch_private.constant_to_dynamo
@torch_private.untraced
def _code_of(activation: Any) -> str:
    if not callable(activation):
        raise TypeError(f"activation is a {type(activation).__name__}: {ADVICE}")
    try:
        key = _snapshot(activation, set())
    except LookupError:
        return _trace(activation)
    if (code := _codes.get(key)) is None:
        if len(_codes) >= MAX_REMEMBERED:
            _codes.clear()
        code = _codes[key] = _trace(activation)
    return code


def _trace(activation: Callable) -> str:
    from cutegemm.kernels.parts.activations import trace  # and with it the DSL

    try:
        with _LOCK:
            return trace(activation)
    except Exception as error:
        raise TypeError(f"activation {activation!r} cannot be traced: {ADVICE}") from error


def _snapshot(value: Any, seen: set[int]) -> Hashable:
    """Record all that a function can read, which costs a fraction of tracing it.

    Raises LookupError if it can reach anything that may change unseen, such as a list or an object.
    """
    if type(value) in CONSTANTS:
        return repr(value)  # which tells 1 from 1.0, and 0.0 from -0.0
    if type(value) is tuple:
        return tuple(_snapshot(each, seen) for each in value)
    if isinstance(value, ModuleType | type) or inspect.isroutine(value):
        home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
        if str(home).partition(".")[0] in PURE_MODULES and not inspect.ismethod(value):
            return value
    if type(value) is not FunctionType:
        raise LookupError(value)
    if id(value) in seen:
        return value.__code__
    seen.add(id(value))
    code, cells = value.__code__, value.__closure__ or ()
    if "cutlass" in code.co_filename and hasattr(value, "__wrapped__"):  # by `@cute.jit`
        return "jit", _snapshot(value.__wrapped__, seen)
    attributes = vars(value)
    if "_decorator_kind" in attributes:  # the DSL keeps its state here, and rewrites the code
        code, attributes = attributes.get("_original_code", code), {}
    names = [x for x in _globals_read(code) if x in value.__globals__ or x not in PURE_BUILTINS]
    reads = (
        *(value.__globals__[name] for name in names),
        *(cell.cell_contents for cell in cells),
        value.__defaults__,
        *(value.__kwdefaults__ or {}).items(),
        *attributes.items(),
    )
    return code, _snapshot(reads, seen)


@functools.lru_cache(MAX_REMEMBERED)
def _globals_read(code: CodeType) -> tuple[str, ...]:
    """An import counts as reading `__import__`, which is no pure built-in."""
    own = [
        x.argval if x.opname == "LOAD_GLOBAL" else "__import__"
        for x in dis.get_instructions(code)
        if x.opname in ("LOAD_GLOBAL", "IMPORT_NAME")
    ]
    inner = (_globals_read(x) for x in code.co_consts if isinstance(x, CodeType))
    return tuple(sorted(set(own).union(*inner)))


def _guard(context: Any) -> None:
    """Have Dynamo compile again whenever the activation traces to other code.

    Left alone, it would guard a function by its bytecode, and not by the values that it reads.
    """
    variable = torch_private.traced_argument(context)
    try:
        activation = variable.as_python_constant()
    except NotImplementedError:
        activation = None
    # Dynamo guards the constants in a closure that it has made itself, but nothing else in it.
    cells = getattr(activation, "__closure__", None) or ()
    is_fixed = all(isinstance(x.cell_contents, (*CONSTANTS, ModuleType)) for x in cells)
    if not (variable.source or (type(activation) is FunctionType and is_fixed)) or not activation:
        context.graph_break("the activation reads an object that may change")
    code = _code_of(activation)

    def add(builder: Any, guard: Any) -> None:
        words = ["the activation traces to the same code"], None
        if variable.source:
            builder.get_guard_manager(guard).add_lambda_guard(lambda x: _code_of(x) == code, *words)
        else:
            builder.guard_manager.root.add_lambda_guard(
                lambda _: _code_of(activation) == code, *words
            )

    source = variable.source or torch_private.GlobalStateSource()
    torch_private.install_guard(source.make_guard(add))
