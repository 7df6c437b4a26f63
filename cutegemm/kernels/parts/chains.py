"""Chains: pointwise arithmetic as text, which an op can take and a kernel can be named by.

    "g = x * sigmoid(1.702 * t0); store(g * t1); g"

The syntax is Python's, but the text is only ever read by `evaluate`. The last statement is the
result, and each `store` is a further output. Host code may import this file.
"""

import ast
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

# All but `narrow`, which rounds to the operands' type, mean what torch's of the same name do.
UNARY = "neg abs exp log tanh sigmoid erf sqrt rsqrt reciprocal logical_not narrow".split()
BINARY = "add sub mul div minimum maximum lt le gt ge eq ne logical_and logical_or".split()
ACTIVATIONS = "relu gelu gelu_tanh silu".split()
ARITIES = dict.fromkeys([*UNARY, *ACTIVATIONS, "store"], 1) | dict.fromkeys(BINARY, 2)
ARITIES["where"] = 3

_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div"}


def evaluate(chain: str, inputs: Mapping[str, Any], call: Callable[..., Any]) -> list[Any]:
    """Return the result, then what is stored. `call(name, *arguments)` applies a function.

    A number reaches it as a Python float. Raises ValueError if the text is no chain of `inputs`.
    """
    names, stored = {"inf": math.inf, "nan": math.nan, **inputs}, []

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(float(number) | int(number)):
                return float(number)
            case ast.Name(name) if name in names:
                return names[name]
            case ast.UnaryOp(ast.USub(), operand):
                x = value(operand)
                return -x if isinstance(x, float) else call("neg", x)
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                return call(_OPERATORS[type(operator)], value(left), value(right))
            case ast.Call(ast.Name("store"), [operand], []):
                stored.append(value(operand))
                return stored[-1]
            case ast.Call(ast.Name(name), operands, []) if ARITIES.get(name) == len(operands):
                return call(name, *map(value, operands))
        raise ValueError(f"chain has {ast.unparse(node)!r}, which is unknown")

    result = None
    for statement in _parse(chain):
        match statement:
            case ast.Assign([ast.Name(name)], operand):
                result = names[name] = value(operand)
            case ast.Expr(operand):
                result = value(operand)
            case _:
                raise ValueError(f"chain has {ast.unparse(statement)!r}, which is no arithmetic")
    return [result, *stored]


def count_stores(chain: str) -> int:
    nodes = (node for statement in _parse(chain) for node in ast.walk(statement))
    return sum(isinstance(node, ast.Name) and node.id == "store" for node in nodes)


@functools.lru_cache(1024)
def _parse(chain: str) -> list[ast.stmt]:
    try:
        return ast.parse(chain or "?").body
    except SyntaxError as error:
        raise ValueError(f"chain is {chain!r}, which cannot be read") from error
