"""The variables of a Python config, as its statements change them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from anchorkit.configs.syntax.tree import UNKNOWN, Keys, Node
from anchorkit.files import MAX_VALUES

_MAX_COPIED = 5 * MAX_VALUES


class Variables:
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
