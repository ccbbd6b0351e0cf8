"""A Jinja environment that ends a template which runs too long, or builds too much text."""

from collections.abc import Iterable, Iterator, Sized
from contextvars import ContextVar
from time import thread_time
from typing import Any

from jinja2 import Template, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

SECONDS = 5
CHARACTERS = 32 * 2**20

_deadline: ContextVar[float] = ContextVar("deadline")


class MeteredEnvironment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "+"})

    def compile_metered(self, source: str) -> Template:
        self.filters |= {"_paced": _paced, "_bounded": _bounded}
        return self.from_string(_Meters().visit(self.parse(source)).set_environment(self))

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        _check_time()
        for argument in arguments:
            _bounded(argument)  # as in ljust(10**10)
        return _bounded(super().call(context, function, *arguments, **keywords))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "*" and isinstance(left, Sized) != isinstance(right, Sized):
            _bounded(len(left) * right if isinstance(left, Sized) else left * len(right))
        elif operator == "**":
            _bounded(right << 16 if isinstance(right, int) else 0)
        return _bounded(super().call_binop(context, operator, left, right))


def render(template: Template, variables: dict[str, Any]) -> str:
    _deadline.set(thread_time() + SECONDS)
    pieces, length = [], 0
    for piece in template.generate(variables):
        pieces.append(piece)
        _bounded(length := length + len(piece))
    return "".join(pieces)


class _Meters(NodeTransformer):
    """Loops, filters and the ~ operator have no hook of their own."""

    def visit_For(self, node: nodes.For) -> nodes.Node:  # noqa: N802
        self.generic_visit(node)
        node.iter = _through("_paced", node.iter)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:  # noqa: N802
        self.generic_visit(node)
        return _through("_bounded", node)

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:  # noqa: N802
        self.generic_visit(node)
        node.args = [_through("_bounded", argument) for argument in node.args]
        return _through("_bounded", node) if node.node else node


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _paced(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_time()
        yield item


def _bounded(value: Any) -> Any:
    size = len(value) if isinstance(value, str | list) else value if type(value) is int else 0
    if size > CHARACTERS:
        raise OverflowError(f"it builds more than {CHARACTERS} characters")
    return value


def _check_time() -> None:
    if thread_time() > _deadline.get():
        raise TimeoutError(f"it ran for more than {SECONDS} seconds")
