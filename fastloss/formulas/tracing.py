"""From a function in ordinary PyTorch to code that gives its value and its slopes on either back end."""

import hashlib
import inspect
import itertools
import linecache
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

from fastloss import _compat
from fastloss.formulas import xp
from fastloss.formulas.expressions import Expression, Value, as_expression, as_number, slopes_of, statements

Fused = Callable[..., tuple[Any, ...]]


class Formula:
    """A function of one element, traced when it was defined. Calling it calls the function."""

    by_key: ClassVar[WeakValueDictionary[str, "Formula"]] = WeakValueDictionary()  # operators take only strings
    _serials: ClassVar = itertools.count()

    def __init__(self, function: Callable[..., Any]) -> None:
        if not inspect.isfunction(function):
            raise TypeError(f"formula takes a Python function, got {type(function).__name__}")
        self.function, self.name = function, function.__name__
        self.__module__, self.__doc__ = function.__module__, function.__doc__
        parameters = inspect.signature(function).parameters.values()
        if not parameters or any(p.kind != p.POSITIONAL_OR_KEYWORD or p.default is not p.empty for p in parameters):
            raise TypeError(f"formula {self.name} must take the score, then its numbers by name, with no defaults")
        self.parameters = tuple(parameter.name for parameter in parameters)
        self._code = self._traced_code()
        self._fused: dict[object, Fused] = {}
        self.key = f"{_digest(self._code)}-{next(self._serials)}"
        self.by_key[self.key] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<formula {self.name}({', '.join(self.parameters)})>"

    def __reduce__(self) -> str:
        return self.function.__qualname__  # copied and pickled as a function is

    @property
    def steps(self) -> int:
        return len(self._code)

    def _trace(self, arguments: Sequence[str]) -> tuple[list[Expression], list[Value]]:
        """With each parameter read by this code."""
        tape: dict[str, Expression] = {}
        inputs = [Expression(tape, code) for code in arguments]
        results = self.function(*inputs)
        return inputs, [as_number(result) for result in (results if isinstance(results, tuple) else (results,))]

    def _traced_code(self) -> list[str]:
        inputs, results = self._trace([f"<{name}>" for name in self.parameters])
        self._values_and_slopes(results, inputs[:1])
        return statements(inputs[0].tape, results)

    def _values_and_slopes(self, results: list[Value], inputs: list[Expression]) -> tuple[list[Value], list[Value]]:
        if len(results) not in (1, 2):
            raise TypeError(f"formula {self.name} must return a value, or a value and its slope, got {len(results)}")
        value, *own_slope = results
        return [value], own_slope + slopes_of(value, inputs[len(own_slope) :])

    def require_unchanged(self) -> None:
        """The library's own read nothing that can change."""
        if self.__module__ and self.__module__.startswith("fastloss."):
            return
        inputs, results = self._trace([f"<{name}>" for name in self.parameters])
        if statements(inputs[0].tape, results) != self._code:
            raise RuntimeError(
                f"formula {self.name} reads a value or function that has changed since it was defined. "
                "Make a number that changes one of its arguments, or define the formula again."
            )

    def fused(self, leading: tuple[str, ...], numbers: tuple[str, ...], slopes: tuple[str, ...]) -> Fused:
        """As a function `(*leading, numbers)`, in which `numbers` is a tuple.

        It returns the value, its slope in the first argument, and then those in the arguments named by `slopes`.
        """
        if (leading, numbers, slopes) not in self._fused:
            codes = {name: name for name in leading} | {name: f"numbers[{k}]" for k, name in enumerate(numbers)}
            inputs, results = self._trace([leading[0], *(codes[name] for name in self.parameters[1:])])
            first, by_name = inputs[0], dict(zip(self.parameters[1:], inputs[1:], strict=True))
            wanted = [by_name[name] if name in by_name else Expression(first.tape, f"<{name}>") for name in slopes]
            values, found = self._values_and_slopes(results, [first, *wanted])
            lines = statements(first.tape, [*(as_expression(value, first) for value in values), *found])
            self._fused[leading, numbers, slopes] = _function(leading, tuple(lines))
        return self._fused[leading, numbers, slopes]


class AnchorFormula(Formula):
    """From an anchor's pools to its loss in two parts, and what each part adds to its divisor.

    It takes `positives`, then any of `negatives`, `positive_count`, `negative_count` and the numbers. The positives'
    gradient is divided as the first part is, and the negatives' as the second.
    """

    def _values_and_slopes(self, results: list[Value], inputs: list[Expression]) -> tuple[list[Value], list[Value]]:
        first, second, _, _ = results
        return results, slopes_of(first + second, inputs)


class Pool(NamedTuple):
    """A formula, and how each row's terms become one number: "sum" or "logsumexp"."""

    formula: Formula
    reduction: str


@_compat.disable_compile
def formula(function: Callable[..., Any]) -> Formula:
    """Mark a function of one similarity or distance, to be fused into the kernels.

    The function takes the score and then any numbers by name, and returns the score's term. It is written in ordinary
    elementwise PyTorch, and its slopes are derived from that. It may return `(term, slope)` instead, where the slope
    in the score has a cheaper or safer form; `check_slopes` checks that one.

    It is traced here, so constants, closures and the functions that it calls are read now. A loss raises if they have
    changed since.

    Example:
        >>> @formula
        ... def hinge(d, margin):
        ...     return (margin - d).relu()
    """
    return Formula(function)


def _digest(lines: Sequence[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]


@cache
def _function(leading: tuple[str, ...], body: tuple[str, ...]) -> Fused:
    """Named after its code, which Triton reads from `linecache` and keys its builds by."""
    name = f"formula_{_digest([*leading, *body])}"
    lines = [f"def {name}({', '.join(leading)}, numbers):\n", *(f"    {line}\n" for line in body)]
    file, scope = f"<fastloss {name}>", {"xp": xp, "__name__": __name__}
    linecache.cache[file] = (len("".join(lines)), None, lines, file)
    exec(compile("".join(lines), file, "exec"), scope)
    return scope[name]  # type: ignore[return-value]
