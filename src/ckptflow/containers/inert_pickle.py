"""Reads a pickle as plain data. Nothing that it names is imported, called or constructed.

`pickle.Unpickler` with a strict `find_class` runs no code either, but it allocates whatever a damaged memo index
asks for, and hashing a nested key can hang or crash it.
"""

import io
import pickletools
from pathlib import Path
from typing import Any

import msgspec

from ckptflow.containers.stored import check_limit, damaged

MAX_PICKLE_BYTES = 16 << 20
MAX_PICKLE_OPS = 500_000  # a tensor takes about 30

_OPS = pickletools.opcodes
_LITERALS = {op.name for op in _OPS if op.arg and op.stack_after and op.stack_after != [pickletools.anyobject]}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
# For the instructions that take everything above a mark: how many more they take from below it.
_BELOW_MARK = {op.name: n for op in _OPS for n, item in enumerate(op.stack_before) if item is pickletools.markobject}


class Name(msgspec.Struct, frozen=True):
    """A class or function that the pickle refers to."""

    module: str
    name: str


def as_dict(items: list[Any]) -> dict[str, Any]:
    """From keys and values in turn. Only text can name a weight, so other keys are dropped unhashed."""
    return {key: value for key, value in zip(items[::2], items[1::2], strict=True) if isinstance(key, str)}


class InertUnpickler:
    """An object becomes a dict of the items that are set on it, so every kind of mapping keeps its content."""

    max_ops = MAX_PICKLE_OPS

    def __init__(self, path: Path, data: bytes) -> None:
        self.path, self.stream, self._count = path, io.BytesIO(data), 0

    def call(self, function: object, arguments: tuple[Any, ...]) -> object:
        """What stands for the result of a call."""
        raise NotImplementedError

    def persistent(self, identity: object) -> object:
        """What stands for an object that is kept outside the pickle."""
        raise NotImplementedError

    def read(self) -> Any:
        """The stream's next pickle."""
        try:
            return self._run()
        except (ValueError, LookupError, RecursionError) as error:
            raise damaged(self.path, f"its pickle is invalid, cut short or too long ({error!s:.100})") from error

    def _run(self) -> Any:
        stack: list[Any] = []
        below: list[list[Any]] = []
        memo: dict[Any, Any] = {}
        for op, argument, _ in pickletools.genops(self.stream):
            self._count += 1
            if self._count > self.max_ops:
                check_limit(self.path, "the pickle's instruction count", self._count, self.max_ops)
            code = op.name
            if code in _LITERALS:
                stack.append(argument)
            elif code in ("LONG_BINPUT", "BINPUT", "PUT", "MEMOIZE"):
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif code in ("BINGET", "LONG_BINGET", "GET"):
                stack.append(memo[argument])
            elif code in _CONSTANTS:
                stack.append(_CONSTANTS[code])
            elif code == "MARK":
                below.append(stack)
                stack = []
            elif code != "STOP":
                operands: list[Any] = []
                if code in _BELOW_MARK:
                    operands, stack = stack, below.pop()
                for _ in range(_BELOW_MARK.get(code, len(op.stack_before))):
                    operands.insert(0, stack.pop())
                if op.stack_after:
                    stack.append(self.result(code, argument, operands))
        if below or len(stack) != 1:
            raise ValueError("it does not end in one object")
        return stack[0]

    def result(self, code: str, argument: Any, operands: list[Any]) -> object:
        """What an instruction leaves on the stack."""
        match code:
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(operands)
            case "REDUCE":
                if not isinstance(operands[0], Name | dict) or not isinstance(operands[1], tuple):
                    raise ValueError("a call has no function or no arguments")
                return self.call(*operands)
            case "BINPERSID":
                return self.persistent(*operands)
            case "LIST" | "EMPTY_LIST":
                return operands
            case "DICT":
                return as_dict(operands)
            case "SETITEM" | "SETITEMS" if isinstance(operands[0], dict):
                operands[0].update(as_dict(operands[1:]))
            case "APPEND" | "APPENDS" if isinstance(operands[0], list):
                operands[0].extend(operands[1:])
            case "GLOBAL":
                return Name(*argument.partition(" ")[::2])
            case "STACK_GLOBAL" if all(isinstance(part, str) for part in operands):
                return Name(*operands)
        return operands[0] if code.startswith(("SETITEM", "APPEND", "BUILD")) else {}
