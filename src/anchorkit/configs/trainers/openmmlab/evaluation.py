"""Works out a Python config's values from its syntax tree, without running it.

It follows literals, variables, `dict(...)`, indexing, arithmetic and `_base_`. Whatever else a
value depends on makes it UNKNOWN, which is an error only if that value is needed.
"""

from __future__ import annotations

import ast
import operator
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from anchorkit.configs.syntax.inheritance import merged
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.tree import MAX_NUMBER, UNKNOWN, Keys, Node
from anchorkit.errors import ConfigError
from anchorkit.files import MAX_VALUES

BASE = "_base_"

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}


def evaluate(source: ConfigText, inherit: Callable[[Node | None], Node]) -> tuple[Node, Node]:
    """The file's own variables, and those that it inherits, as its statements leave them."""
    evaluator = _Evaluator(source)
    try:
        with warnings.catch_warnings():
            # Windows paths in strings are full of unknown escapes.
            warnings.simplefilter("ignore")
            statements = ast.parse(source.printable).body
        # As in mmengine, the bases are loaded before anything else, wherever they are named.
        naming = next((s for s in statements if _names_bases(s)), None)
        bases = inherit(evaluator.value(naming.value) if isinstance(naming, ast.Assign) else None)
        evaluator.assign((BASE,), bases)
        for statement in statements:
            if statement is not naming:
                evaluator.follow(statement)
    except SyntaxError as error:
        raise ConfigError(
            f"{source.path}:{error.lineno or 1}: not valid Python: {error.msg}"
        ) from None
    except (RecursionError, MemoryError):
        raise ConfigError(f"{source.path}: nested too deep for a config") from None
    own = dict(evaluator.scope.value)
    inherited = own.pop(BASE)
    return replace(evaluator.scope, value=own), inherited


def _names_bases(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Assign) and getattr(statement.targets[0], "id", "") == BASE


class _Evaluator:
    def __init__(self, source: ConfigText) -> None:
        self.source = source
        self.scope = Node({}, source, 0, len(source.text), "block")
        self._ascii = source.printable.isascii()

    def follow(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign(targets, value):
                for target in targets:
                    self._assign_to(target, self.value(value))
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign_to(target, self.value(value))
            case ast.Expr(ast.Call(ast.Attribute(owner, "update"), arguments, keywords) as call):
                self._update(self._keys(owner), self._dict(call, _pairs(arguments, keywords)))
            case ast.With([ast.withitem(ast.Call(ast.Name("read_base")))]):
                raise self._unknown(statement).error(
                    "read_base() configs are not supported; name the bases in _base_ = [...]"
                )
            case _:
                self._forget(statement)

    def assign(self, keys: Keys, node: Node) -> None:
        self.scope = _with_value(self.scope, keys, node) if keys else self.scope

    def _assign_to(self, target: ast.expr, node: Node) -> None:
        if not isinstance(target, ast.Tuple | ast.List):
            self.assign(self._keys(target), node)
        elif isinstance(node.value, list) and len(node.value) == len(target.elts):
            for part, item in zip(target.elts, node.value, strict=True):
                self._assign_to(part, item)
        else:
            self._forget(target)

    def _update(self, keys: Keys, update: Node) -> None:
        old = self.scope.get(*keys)
        if old and isinstance(old.value, dict) and isinstance(update.value, dict):
            # mmengine's dicts, which the bases are made of, update all the way down.
            values = merged(old, update).value if keys[:1] == (BASE,) else old.value | update.value
            update = replace(old, value=values)
        self.assign(keys, update)

    def _forget(self, statement: ast.stmt | ast.expr) -> None:
        """Makes unknown whatever `statement` may change."""
        for part in ast.walk(statement):
            match part:
                case ast.Expr(ast.Call(ast.Attribute(owner))):
                    self.assign(self._keys(owner), self._unknown(statement))
                case ast.expr() if isinstance(getattr(part, "ctx", None), ast.Store | ast.Del):
                    self.assign(self._keys(part), self._unknown(statement))

    def _keys(self, expression: ast.expr) -> Keys:
        """The way to the variable, or part of one, that `expression` names. () if there is none."""
        match expression:
            case ast.Name(name):
                return (name,)
            case ast.Attribute(owner, name) if keys := self._keys(owner):
                return *keys, name
            case ast.Subscript(owner, index) if keys := self._keys(owner):
                key, container = self.value(index).value, self.scope.get(*keys)
                if isinstance(key, int) and key < 0 and container:
                    key += len(container.entries())
                return *keys, key if isinstance(key, int | str) else ""
        return ()

    def value(self, expression: ast.expr) -> Node:
        match expression:
            case ast.Constant(constant):
                return self._node(expression, constant)
            case ast.List(items) | ast.Tuple(items):
                return self._list(expression, items)
            case ast.Dict(labels, values):
                names = [label and self.value(label).value for label in labels]
                return self._dict(expression, list(zip(names, values, strict=True)))
            case ast.Call(ast.Name("dict"), arguments, keywords):
                return self._dict(expression, _pairs(arguments, keywords))
            case ast.Call(ast.Name("len"), [sized]) if entries := self.value(sized).entries():
                return self._node(expression, len(entries))
            case ast.Name(name) if name in self.scope.value:
                return self.scope.value[name]
            case ast.Set([ast.Set([inner])]):
                return self._node(expression, self.value(inner).value, computed=True)
            case ast.Attribute() | ast.Subscript() if keys := self._keys(expression):
                holder = self.scope.get(*keys[:-1])
                found = dict(holder.entries()).get(keys[-1]) if holder else None
                return self._node(expression, found.value if found else UNKNOWN, computed=True)
            case ast.UnaryOp(ast.USub(), operand):
                value = _calculated(operator.sub, 0, self.value(operand).value)
                return self._node(expression, value)
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                operands = self.value(left).value, self.value(right).value
                return self._node(
                    expression, _calculated(_ARITHMETIC[type(op)], *operands), computed=True
                )
        return self._unknown(expression)

    def _list(self, expression: ast.expr, items: list[ast.expr]) -> Node:
        nodes: list[Node] = []
        for item in items:
            if isinstance(item, ast.Starred):
                spread = self.value(item.value)
                nodes += spread.value if isinstance(spread.value, list) else [self._unknown(item)]
            else:
                nodes.append(self.value(item))
            if len(nodes) > MAX_VALUES:
                break
        # The spans of items that are variables lie elsewhere.
        is_computed = any(isinstance(item, ast.Starred | ast.Name) for item in items)
        return self._node(expression, nodes, computed=is_computed)

    def _dict(self, expression: ast.expr, pairs: list[tuple[Any, ast.expr]]) -> Node:
        values: dict[str, Node] = {}
        for key, item in pairs:
            node = self.value(item)
            if key is None and not isinstance(node.value, dict):
                return self._unknown(expression)
            values |= node.value if key is None else {str(key): node}
        return self._node(expression, values)

    def _unknown(self, part: ast.expr | ast.stmt) -> Node:
        return self._node(part, UNKNOWN)

    def _node(self, part: ast.expr | ast.stmt, value: Any, *, computed: bool = False) -> Node:
        start = self._offset(part.lineno, part.col_offset)
        end = self._offset(part.end_lineno or part.lineno, part.end_col_offset or 0)
        return Node(value, self.source, start, end, "computed" if computed else "flow")

    def _offset(self, line: int, n_bytes: int) -> int:
        """`ast` counts columns in UTF-8 bytes."""
        start = self.source.line_starts[line - 1]
        if self._ascii:
            return start + n_bytes
        return start + len(
            self.source.printable[start : start + n_bytes].encode()[:n_bytes].decode()
        )


def _pairs(arguments: list[ast.expr], keywords: list[ast.keyword]) -> list[tuple[Any, ast.expr]]:
    """A call's (name, value) pairs. The name of a dict that is spread into it is None."""
    return [*((None, a) for a in arguments), *((k.arg, k.value) for k in keywords)]


def _calculated(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    if operation is operator.add and isinstance(left, list) and isinstance(right, list):
        return left + right
    are_numbers = all(type(x) in (int, float) and abs(x) <= MAX_NUMBER for x in (left, right))
    try:
        return operation(left, right) if are_numbers else UNKNOWN
    except ArithmeticError:
        return UNKNOWN


def _with_value(tree: Node, keys: Keys, node: Node) -> Node:
    """A copy of `tree` with `node` at `keys`. A part that cannot hold it becomes unknown."""
    if not keys:
        return node
    child = dict(tree.entries()).get(keys[0])
    if isinstance(tree.value, dict):
        if child is None and len(keys) > 1:
            return tree
        return replace(
            tree, value=tree.value | {keys[0]: _with_value(child or node, keys[1:], node)}
        )
    if child is None:
        return replace(node, value=UNKNOWN)
    items = [_with_value(child, keys[1:], node) if i == keys[0] else x for i, x in tree.entries()]
    return replace(tree, value=items, style="computed")
