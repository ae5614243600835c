"""Works out a Python config's values from its syntax tree. Nothing is ever compiled or run.

It follows literals, variables, `dict(...)`, indexing, arithmetic, list comprehensions of numbers,
`_base_` and `read_base()`. Whatever else a value depends on makes it UNKNOWN, which is an error
only if it is needed.
"""

from __future__ import annotations

import ast
import math
import operator
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from anchorkit.configs.syntax.inheritance import ModuleReference
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.tree import MAX_NUMBER, UNKNOWN, Keys, Node, Style
from anchorkit.errors import ConfigError
from anchorkit.files import MAX_VALUES

BASE = "_base_"

_MODULE = re.compile(r"from\s+([.\w]+)\s")
_MAX_LOOP = 1000
_MAX_COPIED = 5 * MAX_VALUES
_COPIES = ("deepcopy", "array", "asarray", "list", "tuple")
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    # In floats, so that a huge power overflows at once.
    ast.Pow: math.pow,
}


def parse_python(source: ConfigText) -> ast.Module:
    try:
        with warnings.catch_warnings(), _depth_checked(source):
            # Windows paths in strings are full of unknown escapes.
            warnings.simplefilter("ignore")
            return ast.parse(source.printable)
    except SyntaxError as error:
        line = error.lineno or 1
        raise ConfigError(f"{source.path}:{line}: not valid Python: {error.msg}") from None


@contextmanager
def _depth_checked(source: ConfigText) -> Iterator[None]:
    try:
        yield
    except (RecursionError, MemoryError):
        raise ConfigError(f"{source.path}: nested too deep for a config") from None


def evaluate(source: ConfigText, inherit: Callable[[Node | None], Node]) -> tuple[Node, Node]:
    """The file's own variables, and those that it inherits, as its statements leave them."""
    evaluator = _Evaluator(source, inherit)
    statements = parse_python(source).body
    with _depth_checked(source):
        # As in mmengine, the bases are loaded before anything else, wherever they are named.
        assignments = (each for each in statements if isinstance(each, ast.Assign))
        naming = next((a for a in assignments if getattr(a.targets[0], "id", "") == BASE), None)
        bases = inherit(evaluator.value(naming.value) if naming else None)
        evaluator.variables.assign((BASE,), bases)
        for statement in statements:
            if statement is not naming:
                evaluator.follow(statement)
    own = evaluator.variables.values
    inherited = own.pop(BASE)
    return Node(own, source, 0, len(source.text), "block"), inherited


def evaluate_attributes(source: ConfigText, statements: list[ast.stmt]) -> Node:
    """The attributes of `self`, as the statements of a method leave them."""
    evaluator = _Evaluator(source)
    evaluator.variables.assign(("self",), Node({}, source, 0, 0))
    with _depth_checked(source):
        for statement in statements:
            evaluator.follow(statement)
    attributes = evaluator.variables.values["self"]
    if not isinstance(attributes.value, dict):
        raise attributes.unexpected("assignments to attributes")
    return attributes


def evaluate_settings(
    source: ConfigText, settings: Iterable[tuple[str, ast.expr]]
) -> Iterator[tuple[str, Node]]:
    """The value of each setting. It can use those before it as variables."""
    evaluator = _Evaluator(source)
    with _depth_checked(source):
        for name, expression in settings:
            node = evaluator.value(expression)
            evaluator.variables.assign((name,), node)
            yield name, node


def evaluate_string(string: Node, code: str) -> Node | None:
    """The value of `code`, which a file in another language holds. None if it is no expression."""
    inner = replace(string.source, text=code)
    with suppress(ConfigError), _depth_checked(inner):
        match parse_python(inner).body:
            case [ast.Expr(expression)]:
                node = _Evaluator(inner).value(expression)
                return _placed(node, string, is_verbatim=string.text == code)
    return None


def _placed(node: Node, string: Node, *, is_verbatim: bool) -> Node:
    """`node` in the file of `string`. Inside quotes or a tag, only the whole can be edited."""
    value = node.value
    if isinstance(value, list):
        value = [_placed(item, string, is_verbatim=is_verbatim) for item in value]
    if not is_verbatim or isinstance(value, dict):
        value = UNKNOWN if isinstance(value, dict) else value
        return Node(value, string.source, string.start, string.end, "computed")
    start, end = string.start + node.start, string.start + node.end
    return Node(value, string.source, start, end, node.style)


class _Evaluator:
    def __init__(
        self, source: ConfigText, inherit: Callable[[Node | None], Node] | None = None
    ) -> None:
        self.source = source
        self.variables = _Variables()
        self._inherit = inherit or (lambda _: Node({}, source, 0, 0))
        # These hold mmengine's own dicts, which update all the way down.
        self._inherited_names = {BASE}
        self._n_loop_steps = 0

    def follow(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign(targets, value):
                for target in targets:
                    self._assign_to(target, self.value(value))
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign_to(target, self.value(value))
            case ast.Expr(
                ast.Call(ast.Attribute(owner, "update" | "merge"), arguments, keywords) as call
            ) if keys := self._keys(owner):
                new = self._dict(call, _pairs(arguments, keywords))
                self.variables.update(keys, new, deep=keys[0] in self._inherited_names)
            case ast.With([ast.withitem(ast.Call(ast.Name("read_base")))], imports):
                for each in imports:
                    self._import_base(each)
            case ast.ImportFrom(_, names):
                # A class stands where older configs have its name as a string.
                for alias in names:
                    named = alias.name if alias.name[0].isupper() else UNKNOWN
                    node = self._node(statement, named)
                    self.variables.assign((alias.asname or alias.name,), node)
            case _:
                self._forget(statement)

    def _import_base(self, statement: ast.stmt) -> None:
        place = self._node(statement, None)
        module = _MODULE.match(self.source.text, place.start, place.end)
        if not (isinstance(statement, ast.ImportFrom) and statement.module and module):
            raise place.unexpected("an import like `from .base import *`")
        base = self._inherit(ModuleReference.at_span(self.source, *module.span(1)))
        for alias in statement.names:
            found = base.value.get(alias.name) or self._unknown(statement)
            values = base.value if alias.name == "*" else {alias.asname or alias.name: found}
            for name, node in values.items():
                self.variables.assign((name,), node)
                self._inherited_names.add(name)

    def _assign_to(self, target: ast.expr, node: Node) -> None:
        if not isinstance(target, ast.Tuple | ast.List):
            self.variables.assign(self._keys(target), node)
            if isinstance(target, ast.Name) and target.id != BASE:
                self._inherited_names.discard(target.id)
        elif isinstance(node.value, list) and len(node.value) == len(target.elts):
            for part, item in zip(target.elts, node.value, strict=True):
                self._assign_to(part, item)
        else:
            self._forget(target)

    def _forget(self, statement: ast.stmt | ast.expr) -> None:
        """Makes unknown whatever `statement` may change."""
        for part in ast.walk(statement):
            match part:
                case ast.Expr(ast.Call(ast.Attribute(owner))):
                    self.variables.assign(self._keys(owner), self._unknown(statement))
                case ast.expr() if isinstance(getattr(part, "ctx", None), ast.Store | ast.Del):
                    self.variables.assign(self._keys(part), self._unknown(statement))

    def _keys(self, expression: ast.expr) -> Keys:
        """The way to the variable, or part of one, that `expression` names. () if there is none."""
        match expression:
            case ast.Name(name):
                return (name,)
            case ast.Attribute(owner, name) if keys := self._keys(owner):
                return *keys, name
            case ast.Subscript(owner, index) if keys := self._keys(owner):
                key, container = self.value(index).value, self.variables.peek(keys)
                if isinstance(key, int) and key < 0 and container:
                    key += _length(container)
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
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), [copied]) if name in _COPIES:
                return self._node(expression, self.value(copied).value, computed=True)
            case ast.Call(ast.Name("len"), [sized]) if length := _length(self.value(sized)):
                return self._node(expression, length)
            case ast.Call(ast.Name("range"), bounds, []):
                return self._range(expression, [self.value(end).value for end in bounds])
            case ast.ListComp(element, [ast.comprehension(ast.Name(name), over, [])]):
                return self._comprehension(expression, element, name, self.value(over))
            case ast.Name(name) if variable := self.variables.read((name,)):
                return variable
            case ast.Set([ast.Set([inner])]):
                return self._node(expression, self.value(inner).value, computed=True)
            case ast.Subscript(owner, ast.Slice(lower, upper, None)):
                whole = self.value(owner).value
                ends = [self.value(end).value if end else None for end in (lower, upper)]
                if isinstance(whole, list) and all(isinstance(end, int | None) for end in ends):
                    return self._node(expression, whole[ends[0] : ends[1]], computed=True)
            case ast.Attribute() | ast.Subscript() if keys := self._keys(expression):
                found = self.variables.read(keys)
                return self._node(expression, found.value if found else UNKNOWN, computed=True)
            case ast.UnaryOp(ast.USub(), operand):
                value = _calculated(operator.sub, 0, self.value(operand).value)
                return self._node(expression, value)
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                operands = self.value(left).value, self.value(right).value
                value = _calculated(_ARITHMETIC[type(op)], *operands)
                return self._node(expression, value, computed=True)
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

    def _range(self, expression: ast.expr, ends: list[Any]) -> Node:
        try:
            numbers = range(*ends)
        except (TypeError, ValueError):
            return self._unknown(expression)
        if numbers[_MAX_LOOP:]:
            return self._unknown(expression)
        return self._node(expression, [self._node(expression, n) for n in numbers], computed=True)

    def _comprehension(self, whole: ast.expr, element: ast.expr, name: str, over: Node) -> Node:
        """Only of numbers: dicts that are made in a loop could not be edited one by one."""
        if not isinstance(over.value, list) or len(over.value) > _MAX_LOOP:
            return self._unknown(whole)
        self._n_loop_steps += len(over.value) * sum(1 for _ in ast.walk(element))
        if self._n_loop_steps > MAX_VALUES:
            return self._unknown(whole)
        outer, items = self.variables.values.get(name), []
        for item in over.value:
            self.variables.assign((name,), item)
            items.append(self.value(element))
        self.variables.assign((name,), outer or self._unknown(whole))
        made = self._node(whole, items, computed=True)
        self._n_loop_steps += made.weight
        is_numeric = all(type(node.value) in (int, float, list) for _, node in made.walk())
        return made if is_numeric else self._unknown(whole)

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
        style: Style = "computed" if computed else "flow"
        return self.variables.counted(Node(value, self.source, start, end, style))

    def _offset(self, line: int, n_bytes: int) -> int:
        """`ast` counts columns in UTF-8 bytes."""
        start, text = self.source.line_starts[line - 1], self.source.printable
        if text.isascii():
            return start + n_bytes
        return start + len(text[start : start + n_bytes].encode()[:n_bytes].decode())


class _Variables:
    """Values by name. A change to one variable never shows in another.

    A list or dict is copied at its first change, and changed in place from then on, until it is
    read whole. So n changes to one dict take linear time.
    """

    def __init__(self) -> None:
        self.values: dict[str, Node] = {}
        self._unshared: defaultdict[str, set[Node]] = defaultdict(set)
        self._n_copied = 0

    def peek(self, keys: Keys) -> Node | None:
        """The node at `keys`, which the caller must not keep."""
        node = self.values.get(str(keys[0])) if keys else None
        for key in keys[1:]:
            node = node and node.child(key)
        return node

    def read(self, keys: Keys) -> Node | None:
        node = self.peek(keys)
        if node and isinstance(node.value, dict | list):
            self._unshared.pop(str(keys[0]), None)
        return node

    def assign(self, keys: Keys, node: Node) -> None:
        name = str(keys[0]) if keys else ""
        if len(keys) == 1:
            self.values[name] = node
        elif name in self.values:
            self.values[name] = self._with(self.values[name], keys[1:], node, self._unshared[name])

    def update(self, keys: Keys, new: Node, *, deep: bool) -> None:
        """As `dict.update`. With `deep`, dicts inside it are updated too, and not replaced."""
        old = self.peek(keys)
        if not (old and isinstance(old.value, dict) and isinstance(new.value, dict)):
            self.assign(keys, new)
            return
        for key, child in new.entries():
            if deep and not child.at("_delete_"):
                self.update((*keys, key), child, deep=True)
            else:
                self.assign((*keys, key), child)

    def counted(self, node: Node) -> Node:
        """`node`, which is new. Raises ConfigError once the config has made too many values."""
        self._n_copied += len(node.value) if isinstance(node.value, dict | list) else 0
        if self._n_copied > _MAX_COPIED:
            raise node.error(f"too large for a config: it copies over {_MAX_COPIED:,} values")
        return node

    def _with(self, tree: Node, keys: Keys, node: Node, unshared: set[Node]) -> Node:
        """`tree` with `node` at `keys`. A part that cannot hold it becomes unknown."""
        child, is_dict = tree.child(keys[0]), isinstance(tree.value, dict)
        if child is None and not is_dict:
            return replace(node, value=UNKNOWN)
        if child is None and len(keys) > 1:
            return tree
        if tree not in unshared:
            style = tree.style if is_dict else "computed"
            tree = self.counted(replace(tree, value=tree.value.copy(), style=style))
            unshared.add(tree)
        old_weight = child.weight if child else 0
        new = self._with(child, keys[1:], node, unshared) if child and len(keys) > 1 else node
        tree.value[keys[0]] = new
        tree.measure(tree.weight - old_weight + new.weight, max(tree.depth, new.depth + 1))
        return tree


def _length(node: Node) -> int:
    return len(node.value) if isinstance(node.value, dict | list) else 0


def _pairs(arguments: list[ast.expr], keywords: list[ast.keyword]) -> list[tuple[Any, ast.expr]]:
    """A call's (name, value) pairs. The name of a dict that is spread into it is None."""
    return [*((None, a) for a in arguments), *((k.arg, k.value) for k in keywords)]


def _calculated(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    if operation is operator.add and isinstance(left, list) and isinstance(right, list):
        return left + right
    if operation is operator.mul and isinstance(left, list) and type(right) is int:
        return left * right if 0 <= max(len(left), 1) * right <= MAX_VALUES else UNKNOWN
    are_numbers = all(type(x) in (int, float) and abs(x) <= MAX_NUMBER for x in (left, right))
    try:
        return operation(left, right) if are_numbers else UNKNOWN
    except (ArithmeticError, ValueError):
        return UNKNOWN
