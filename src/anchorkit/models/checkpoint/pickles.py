"""Reads a pickle as plain data. Imports and calls are recorded, never executed.

`pickle.Unpickler` with a custom `find_class` is not safe enough: a few bytes can make it reserve
gigabytes for its memo, or overflow the C stack hashing a nested key.
"""

from __future__ import annotations

import pickletools
from dataclasses import dataclass, field
from itertools import islice
from typing import IO, Any

from anchorkit.errors import ModelError

# The largest stock model, YOLOv7-E6E with its average and optimiser, takes 1 MB and 360,000 steps.
MAX_BYTES = 16 << 20
MAX_STEPS = 2_000_000
MAX_NESTING = 500

_MAX_KEY_LENGTH = 1000
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_VALUES = frozenset(
    op.name
    for op in pickletools.opcodes
    if any(kind in op.name for kind in ("INT", "FLOAT", "STRING", "UNICODE", "BYTE"))
) | {"LONG", "LONG1", "LONG4"}


@dataclass(eq=False, repr=False, slots=True)
class Call:
    """A class or function by its last name, what it was to be called with, and the state to set."""

    name: str
    args: Any = ()
    state: Any = None


@dataclass(eq=False, repr=False)
class Pickle:
    """`references` are the persistent ids, which also appear unchanged in `value`."""

    value: Any = None
    references: list[Any] = field(default_factory=list)


def read_pickle(stream: IO[bytes]) -> Pickle:
    """The pickle that starts at the position of `stream`, which is left just after it.

    Objects become `Call`s, ordered dicts dicts and sets lists. An entry is left out unless its key
    is short text or a small integer. The result may hold cycles, and the same part many times.
    """
    try:
        return _Machine().run(stream)
    except (ValueError, LookupError, TypeError, OverflowError) as error:
        reason = str(error)[:100]
        raise ModelError(f"the checkpoint is cut short or damaged ({reason})") from None


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.references: list[Any] = []

    def run(self, stream: IO[bytes]) -> Pickle:
        stack = self.stack
        memo: dict[int, Any] = {}
        argument: Any
        for opcode, argument, _ in islice(pickletools.genops(stream), MAX_STEPS):
            name = opcode.name
            if name in ("LONG_BINPUT", "BINPUT", "MEMOIZE"):
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif name in ("BINGET", "LONG_BINGET"):
                stack.append(memo[argument])
            elif name in _VALUES:
                stack.append(argument)
            elif name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            elif name == "STOP":
                return Pickle(stack.pop(), self.references)
            else:
                self.step(name, argument)
        raise ModelError(f"its pickle has over {MAX_STEPS:,} steps, far more than a detector's")

    def step(self, name: str, argument: Any) -> None:
        stack = self.stack
        match name:
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                callee, args, *_ = self.pop(3 if name == "NEWOBJ_EX" else 2)
                called = callee.name if isinstance(callee, Call) else ""
                stack.append({} if called == "OrderedDict" else Call(called, args))
            case "MARK":
                self.marks.append(len(stack))
                if len(self.marks) > MAX_NESTING:
                    raise ModelError(f"its pickle is nested over {MAX_NESTING} deep")
            case "TUPLE" | "FROZENSET":
                stack.append(tuple(self.pop_marked()))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self.pop(int(name[-1]))))
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "SETITEM" | "SETITEMS":
                self.set_items(self.pop(2) if name == "SETITEM" else self.pop_marked())
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self.pop(1) if name == "APPEND" else self.pop_marked()
                if isinstance(stack[-1], list):
                    stack[-1].extend(items)
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Call):
                    stack[-1].state = state
            case "BINPERSID":
                self.references.append(stack[-1])
            case "GLOBAL":
                stack.append(Call(argument.rpartition(" ")[2]))
            case "STACK_GLOBAL":
                last_name = self.pop(2)[1]
                stack.append(Call(last_name if isinstance(last_name, str) else ""))
            case "POP":
                stack.pop()
            case "POP_MARK":
                self.pop_marked()
            case "PROTO" | "FRAME":
                pass
            case _:
                raise ModelError(f"its pickle uses {name}, which torch does not write")

    def pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def pop_marked(self) -> list[Any]:
        start = self.marks.pop()
        items = self.stack[start:]
        del self.stack[start:]
        return items

    def set_items(self, items: list[Any]) -> None:
        if isinstance(target := self.stack[-1], dict):
            pairs = zip(items[::2], items[1::2], strict=True)
            target.update([pair for pair in pairs if _is_key(pair[0])])


def _is_key(key: object) -> bool:
    """Whether it hashes and compares in bounded time, and cannot be made to collide."""
    if isinstance(key, str):
        return len(key) <= _MAX_KEY_LENGTH
    return isinstance(key, int) and 0 <= key < 2**32
