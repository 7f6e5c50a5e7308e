"""Run a Jinja template as Hugging Face does, but without trusting it.

Jinja's sandbox keeps a template away from Python's internals. On top of that, every call, filter,
operator, literal, loop turn and piece of output here answers to a `Budget`.
"""

import functools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from types import GeneratorType
from typing import Any, NoReturn

from jinja2 import Template, TemplateNotFound, TemplateSyntaxError, Undefined, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.loaders import DictLoader
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from prism.errors import ModelError, PrismError, RequestError
from prism.text.budget import Budget
from prism.text.special import unescape

_LONGEST_SOURCE = 1 << 19

# Operations whose result can be as large as the product of two operands, which is too late to
# find out afterwards. That product is far above most real results, hence the slack.
_FORMATS = {"%", "format", "format_map"}
_MULTIPLIERS = _FORMATS | {
    *("*", "batch", "center", "expandtabs", "indent", "join", "ljust", "replace", "rjust"),
    *("round", "slice", "to_bytes", "tojson", "translate", "urlize", "wordwrap", "zfill"),
}
_SLACK = 64
# A format field that takes its width from an argument.
_VARIABLE_WIDTH = re.compile(r"%[-+ #\d.]*+\*|\{[^{}]*+\{")
# Jinja adds these to the keywords of a call, for its own use.
_SCOPES = ("_loop_vars", "_block_vars")
# Kimi's templates keep a queue in a namespace. A list that changed would escape its measure.
_APPEND = re.compile(r"set _ = (\w+\.\w+)\.append\((\w+)\)")
_POP = re.compile(r"set (\w+) = (\w+\.\w+)\.pop\(0\)")

_budget: ContextVar[Budget] = ContextVar("budget")


def render(source: str, variables: Mapping[str, object]) -> str:
    """The template's output. A `ModelError` blames the template, a `RequestError` its input."""
    template = _compile(source)
    previous = _budget.set(Budget([source, variables]))
    try:
        return template.render(variables)
    except PrismError:
        raise
    except (SecurityError, TemplateNotFound, OverflowError, RecursionError) as error:
        raise ModelError(f"the chat template is not safe to run: {error}") from None
    except Exception as error:  # Whatever Python raises for an operation on the wrong kind of data.
        raise RequestError(f"the chat template cannot render this conversation: {error}") from None
    finally:
        _budget.reset(previous)


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> Template:
    if len(source) > _LONGEST_SOURCE:
        raise ModelError(f"the chat template is longer than {_LONGEST_SOURCE} characters")
    environment = _Environment()
    try:
        tree = _Meter().visit(environment.parse(_without_mutation(source)))
        return environment.from_string(tree.set_environment(environment))
    except TemplateSyntaxError as error:
        raise ModelError(
            f"the chat template does not compile: line {error.lineno}: {error.message}"
        ) from None
    except (SyntaxError, ValueError, RecursionError) as error:  # Python's own limits.
        raise ModelError(f"the chat template does not compile: {error}") from None


def _without_mutation(source: str) -> str:
    source = _APPEND.sub(r"set \1 = \1 + [\2]", source)
    return _POP.sub(r"set \1 = \2[0] %}{% set \2 = \2[1:]", source)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[loopcontrols, _GenerationBlock],
            loader=DictLoader({}),
            optimized=False,
        )
        del self.globals["lipsum"]
        self.globals |= {
            "namespace": _Namespace,
            "raise_exception": _raise_exception,
            "strftime_now": _strftime_now,
        }
        filters: dict[str, Callable[..., Any]] = self.filters | {"tojson": _tojson}
        self.filters = {name: _metered(name, function) for name, function in filters.items()}
        self.filters |= {
            "made": _made,
            "printed": _printed,
            "concatenated": _concatenated,
            "looped": _looped,
        }
        self.binop_table = {name: _metered(name, op) for name, op in self.binop_table.items()}

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Jinja hands out `str.format` in a wrapper.
        method = getattr(function, "__wrapped__", function)
        name = getattr(method, "__name__", "")
        options = [value for key, value in kwargs.items() if key not in _SCOPES]
        for value in (*args, *options):
            _made(value)  # A macro can nest its arguments, through `varargs`.
        if name in _MULTIPLIERS:
            args = _read_out(args)
            _check_product(name, [getattr(method, "__self__", None), *args, *options])
        return _made(super().call(context, function, *args, **kwargs))

    def unsafe_undefined(self, obj: Any, attribute: str) -> Undefined:
        if attribute.startswith("_"):
            raise SecurityError(f"it reaches for {attribute}")
        return super().unsafe_undefined(obj, attribute)


class _Meter(NodeTransformer):
    """Routes what Jinja has no hook for through the filters that answer to the budget."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        match node := self.generic_visit(node):
            case nodes.Concat(nodes=parts):
                return _filtered(nodes.List(parts), "concatenated")
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return _filtered(node, "made")
            case nodes.Getitem(arg=nodes.Slice()):
                return _filtered(node, "made")
            case nodes.Output():
                node.nodes = [_filtered(part, "printed") for part in node.nodes]
            case nodes.For(iter=nodes.Expr() as items):
                node.iter = _filtered(items, "looped")
        return node


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only prints its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Namespace(Namespace):
    """Prints without its contents, which can change after they were measured."""

    def __repr__(self) -> str:
        return "<Namespace>"


def _filtered(node: nodes.Expr, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _made(value: Any) -> Any:
    budget = _budget.get()
    budget.require(budget.measure(value))
    return value


def _printed(value: object) -> object:
    _budget.get().print(value)
    return value


def _looped(items: Iterable[object] | None) -> Iterator[object]:
    """The items of a loop. Some templates loop over `tools` even where it is none."""
    budget = _budget.get()
    for item in () if items is None else items:
        budget.require(0)
        yield item


def _concatenated(parts: list[object]) -> object:
    budget = _budget.get()
    budget.require(sum(map(budget.measure, parts)))
    return _made("".join(map(str, parts)))


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()  # Fails while compiling, so Jinja evaluates nothing then.
        if name == "**":
            budget.require(args[1] * int(args[0]).bit_length())
        elif name in _MULTIPLIERS:
            args = _read_out(args)
            _check_product(name, [*args, *kwargs.values()])
        return _made(function(*args, **kwargs))

    return metered


def _read_out(args: tuple[object, ...]) -> tuple[object, ...]:
    """Filters such as `map` are lazy, which hides their size."""
    return tuple(list(arg) if isinstance(arg, GeneratorType) else arg for arg in args)


def _check_product(name: str, operands: list[object]) -> None:
    """Refuse a multiplying operation before it runs."""
    if all(isinstance(operand, int | float) for operand in operands) and name in ("*", "%"):
        return
    budget = _budget.get()
    if name in _FORMATS:
        pattern = str(operands[0])
        if _VARIABLE_WIDTH.search(pattern.replace("{{", "")):
            raise SecurityError("it formats a field of variable width")
        widths = map(int, re.findall(r"[1-9]\d{0,17}", pattern))
        factors = [len(pattern), max([1, *widths, *map(budget.measure, operands[1:])])]
    else:
        factors = sorted(abs(x) if isinstance(x, int) else budget.measure(x) for x in operands)
    budget.require(max(*factors, math.prod(factors[-2:]) // _SLACK))


def _tojson(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes for HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: object) -> NoReturn:
    raise RequestError(f"the chat template refuses this conversation: {unescape(str(message))}")


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
