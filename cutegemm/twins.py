"""Copies of a model or a function that can be changed, or compiled, apart from the original."""

import copy
import itertools
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

from torch import nn

Model = TypeVar("Model", bound=nn.Module)

_numbers = itertools.count()


def twin_of(model: Model, *shared: object) -> Model:
    """Copy a model's modules, but neither its parameters and buffers nor what is `shared`."""
    kept = *model.parameters(), *model.buffers(), *shared
    return copy.deepcopy(model, {id(each): each for each in kept})


def with_own_code(function: Any) -> Callable:
    """Dynamo keeps graphs, counts them and remembers which sizes change for each code object."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_numbers)}")
    return FunctionType(code, function.__globals__, closure=function.__closure__)
