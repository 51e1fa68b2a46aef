"""What a formula's arguments are while it is traced: values that record each operation, and how to take its slope.

The record is code in `xp`'s names, which both back ends run. Whatever else the formula read is in it as a literal.
"""

import math
import re
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NoReturn, TypeAlias

Value: TypeAlias = Any  # an Expression or a float
Backward = Callable[[Value, "Expression"], Sequence[Value]]  # (slope in the result, result) to slopes in the operands


class Expression:
    __array_ufunc__ = None  # a NumPy scalar on the left then defers to this

    def __init__(
        self,
        tape: dict[str, "Expression"],
        code: str,
        operands: Sequence[Value] = (),
        backward: Backward | None = None,
        *,
        is_mask: bool = False,
    ) -> None:
        """The tape holds each step so far under its code, in order."""
        self.tape, self.code, self.name = tape, code, f"v{len(tape)}"
        self.operands, self.backward, self.is_mask = operands, backward, is_mask
        tape[code] = self

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: tuple = (), kwargs: Any = None) -> Any:
        return _operation(function.__name__)(*args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _operation(name).__get__(self)

    def __bool__(self) -> NoReturn:
        raise TypeError("a formula cannot branch on its arguments; use torch.where, and & or | between conditions")

    def __float__(self) -> NoReturn:
        raise TypeError("a formula's arguments are not Python numbers; use torch.exp for math.exp, and so on")

    def __hash__(self) -> int:
        return id(self)


def _operation(name: str) -> Callable[..., Any]:
    if name not in FUNCTIONS:
        raise TypeError(f"a formula cannot use {name}; it can use arithmetic, comparisons and {', '.join(FUNCTIONS)}")
    return FUNCTIONS[name]


def _checked(value: object) -> Value:
    if isinstance(value, Expression):
        return value
    if isinstance(value, Real):
        return float(value)
    raise TypeError(
        f"a formula works on its arguments and on Python numbers, got {type(value).__name__}; "
        "pass a tensor to it as an argument"
    )


def as_number(value: object) -> Value:
    """A condition counts as 1 or 0."""
    value = _checked(value)
    if not (isinstance(value, Expression) and value.is_mask):
        return value
    if " > " in value.code and isinstance(value.operands[0], Expression):  # on CPU, selecting is slow
        return _record("xp.above({}, {})", *value.operands)
    return _where(value, 1.0, 0.0)


def as_expression(value: Value, beside: Expression) -> Expression:
    """For a place where a back end takes no Python number."""
    if isinstance(value, Expression):
        return value
    return _record("xp.constant({}, {})", value, next(iter(beside.tape.values())))


def spelled(value: Value) -> str:
    if isinstance(value, Expression):
        return value.name
    return repr(value) if math.isfinite(value) else f"float('{value}')"


def _record(template: str, *operands: Value, backward: Backward | None = None, is_mask: bool = False) -> Value:
    tape = next(operand.tape for operand in operands if isinstance(operand, Expression))
    code = template.format(*map(spelled, operands))
    return tape[code] if code in tape else Expression(tape, code, operands, backward, is_mask=is_mask)


def _is(value: Value, constant: float) -> bool:
    return isinstance(value, float) and value == constant


def _add(a: Any, b: Any) -> Any:
    a, b = as_number(a), as_number(b)
    return b if _is(a, 0) else a if _is(b, 0) else _record("{} + {}", a, b, backward=lambda g, _: (g, g))


def _subtract(a: Any, b: Any) -> Any:
    return _record("{} - {}", as_number(a), as_number(b), backward=lambda g, _: (g, -g))


def _multiply(a: Any, b: Any) -> Any:
    a, b = as_number(a), as_number(b)
    return b if _is(a, 1) else a if _is(b, 1) else _record("{} * {}", a, b, backward=lambda g, _: (g * b, g * a))


def _divide(a: Any, b: Any) -> Any:
    a, b = as_number(a), as_number(b)
    return _record("{} / {}", a, b, backward=lambda g, out: (g / b, -g * out / b))


def _power(input: Any, exponent: Any) -> Any:
    a, b = as_number(input), as_number(exponent)
    if isinstance(b, float) and b in (1, 2, 3, 4):
        return math.prod([a] * int(b))

    def backward(g: Any, out: Any) -> tuple[Value, Value]:
        return g * _where(b == 0, 0.0, b * base ** (b - 1)), g * _where(base == 0, 0.0, out * _log(base))

    base = as_expression(a, b) if isinstance(b, Expression) else a
    return _record("xp.pow({}, {})", base, b, backward=backward)


def _comparison(operator: str) -> Callable[[Any, Any], Expression]:
    return lambda a, b: _record(f"{{}} {operator} {{}}", as_number(a), as_number(b), is_mask=True)


def _logic(template: str) -> Callable[..., Expression]:
    return lambda *masks: _record(template, *map(_condition, masks), is_mask=True)


def _condition(value: object) -> Expression:
    if not (isinstance(value, Expression) and value.is_mask):
        raise TypeError("in a formula, &, |, ~ and the first argument of torch.where take comparisons")
    return value


def _where(condition: Any, input: Any, other: Any) -> Any:
    a, b = as_number(input), as_number(other)
    if isinstance(condition, bool):
        return a if condition else b
    mask = _condition(condition)
    a = as_expression(a, mask) if isinstance(b, float) else a
    return _record(
        "xp.where({}, {}, {})", mask, a, b, backward=lambda g, _: (0.0, _where(mask, g, 0.0), _where(mask, 0.0, g))
    )


def _unary(name: str, slope: Callable[[Any, Any], Value] | None) -> Callable[[Any], Any]:
    """`slope` takes the operand and the result."""

    def function(input: Any) -> Expression:
        a = as_number(input)
        return _record(f"xp.{name}({{}})", a, backward=slope and (lambda g, out: (g * slope(a, out),)))

    return function


def _extreme(name: str) -> Callable[[Any, Any], Any]:
    """At a tie the slope goes to the second operand, so a hinge is flat at its corner."""

    def function(input: Any, other: Any) -> Expression:
        a, b = as_number(input), as_number(other)
        a, b = (b, a) if isinstance(a, float) else (a, b)

        def backward(g: Value, _: Expression) -> tuple[Value, Value]:
            if name == "maximum" and isinstance(g, float) and isinstance(b, float):  # on CPU, selecting is slow
                return g * _record("xp.above({}, {})", a, b), 0.0
            first = a > b if name == "maximum" else a < b
            return _where(first, g, 0.0), _where(first, 0.0, g)

        return _record(f"xp.{name}({{}}, {{}})", a, b, backward=backward)

    return function


_maximum, _minimum = _extreme("maximum"), _extreme("minimum")


def _clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    value = input if min is None else _maximum(input, min)
    return value if max is None else _minimum(value, max)


def _negate(a: Any) -> Any:
    return _record("-{}", as_number(a), backward=lambda g, _: (-g,))


_log = _unary("log", lambda a, out: 1 / a)
_sigmoid: Callable = _unary("sigmoid", lambda a, out: out * _sigmoid(-a))
_softplus = _unary("softplus", lambda a, out: _sigmoid(a))

# By PyTorch's names, as functions and as methods.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": _unary("abs", lambda a, out: (a > 0) - (a < 0)),
    "acos": _unary("acos", lambda a, out: -1 / ((1 - a) * (1 + a)).sqrt()),
    "clamp": _clamp,
    "cos": _unary("cos", lambda a, out: -a.sin()),
    "detach": lambda a: _record("{}", _checked(a), is_mask=a.is_mask),
    "exp": _unary("exp", lambda a, out: out),
    "float": as_number,
    "floor": _unary("floor", None),
    "log": _log,
    "log1p": _unary("log1p", lambda a, out: 1 / (1 + a)),
    "maximum": _maximum,
    "minimum": _minimum,
    "pow": _power,
    "relu": lambda input, inplace=False: _maximum(input, 0.0),
    "sigmoid": _sigmoid,
    "sin": _unary("sin", lambda a, out: a.cos()),
    "softplus": _softplus,
    "sqrt": _unary("sqrt", lambda a, out: 0.5 / out),
    "square": lambda a: a * a,
    "tanh": lambda a: 2 * _sigmoid(2 * a) - 1,
    "where": _where,
}

_ARITHMETIC = {"add": _add, "sub": _subtract, "mul": _multiply, "truediv": _divide, "pow": _power}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_METHODS: dict[str, Callable[..., Any]] = {
    **{f"__{name}__": function for name, function in _ARITHMETIC.items()},
    **{f"__r{name}__": lambda a, b, function=function: function(b, a) for name, function in _ARITHMETIC.items()},
    **{f"__{name}__": _comparison(operator) for name, operator in _COMPARISONS.items()},
    "__and__": _logic("{} & {}"),
    "__or__": _logic("{} | {}"),
    "__invert__": _logic("~{}"),
    "__neg__": _negate,
    "__abs__": FUNCTIONS["abs"],
    "where": lambda a, condition, other: _where(condition, a, other),
}
for _name, _method in _METHODS.items():
    setattr(Expression, _name, _method)


def slopes_of(result: Value, inputs: Sequence[Expression]) -> list[Value]:
    """By the chain rule from the result back, as autograd takes them."""
    slopes: dict[str, Any] = {}
    if isinstance(result, Expression):
        slopes[result.name] = 1.0
        for step in reversed(list(result.tape.values())):
            if step.name in slopes and step.backward is not None:
                for operand, slope in zip(step.operands, step.backward(slopes[step.name], step), strict=True):
                    if isinstance(operand, Expression):
                        slopes[operand.name] = slopes.get(operand.name, 0.0) + slope
    return [slopes.get(wanted.name, 0.0) for wanted in inputs]


def statements(tape: dict[str, Expression], results: Sequence[Value]) -> list[str]:
    """The code that returns these results, without the steps that none of them needs."""
    needed, lines = {*map(spelled, results)}, [f"return {', '.join(map(spelled, results))},"]
    scratch = _scratch(tape)
    for step in reversed(tape.values()):
        if step.name in needed:
            lines.append(_statement(step, spare=scratch - needed))
            needed.update(map(spelled, step.operands))
    return lines[::-1]


def _scratch(tape: dict[str, Expression]) -> set[str]:
    """The steps whose values are as large as the score, and that share their memory with no other."""
    score, *steps = tape.values()
    large, shared = {score.name}, {score.name}
    for step in steps:
        operands = {*map(spelled, step.operands)}
        if operands & large and not step.code.startswith("xp.constant"):
            large.add(step.name)
        if step.code in operands:  # detached
            shared |= {step.name, step.code}
    return large - shared


def _statement(step: Expression, spare: set[str]) -> str:
    """Arithmetic overwrites an operand that nothing reads afterwards, which on CPU halves its time."""
    if arithmetic := re.fullmatch(r"(\S+) ([-+*/]) (\S+)", step.code):
        left, operator, right = arithmetic.groups()
        if left not in spare and operator in "+*":
            left, right = right, left
        if left in spare:
            return f"{step.name} = {left}; {step.name} {operator}= {right}"
    return f"{step.name} = {step.code}"
