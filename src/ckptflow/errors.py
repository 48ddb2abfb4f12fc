"""The errors that ckptflow raises on purpose. Each message names the file, the cause and the remedy."""

import errno
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class CkptflowError(Exception):
    """Base of every error that is the input's or the machine's doing, not a bug."""

    exit_status = 2


class InputError(CkptflowError):
    """A checkpoint, config or argument is missing, damaged or ambiguous."""


class RefusalError(CkptflowError):
    """The input is sound, but the requested format or dtype cannot express it."""


class ResourceError(CkptflowError):
    """The disk, the network or a permission stands in the way."""


class VerificationError(CkptflowError):
    """A converted model differs from its source."""

    exit_status = 1


BUG_STATUS, INTERRUPTED_STATUS = 3, 130

# How torch, Python's threads and the dynamic loader say that they found no memory.
_NO_MEMORY = re.compile(
    r"can(no|')t allocate memory|not enough memory|out of memory|bad_alloc"
    r"|can't start new thread|failed to map segment",
    re.IGNORECASE,
)
_REMEDIES = {
    errno.EMFILE: "raise the limit with `ulimit -n`",
    errno.ENOSPC: "free some space, or choose another place",
    errno.EDQUOT: "free some space, or choose another place",
}


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def is_out_of_memory(error: BaseException) -> bool:
    return any(isinstance(cause, MemoryError) or _NO_MEMORY.search(str(cause)) for cause in _chain(error))


@contextmanager
def own_errors() -> Iterator[None]:
    """Turn the operating system's errors, and a lack of memory in any library, into ours."""
    try:
        yield
    except CkptflowError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise ResourceError(
                "out of memory; give the process more, use fewer threads, or choose the verification level `tensors`, "
                "which needs less than `full`"
            ) from error
        if not isinstance(error, OSError):
            raise
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        raise ResourceError("; ".join(filter(None, (message, _REMEDIES.get(error.errno or 0))))) from error


def _describe_bug(error: BaseException) -> str:
    import traceback

    if os.environ.get("CKPTFLOW_TRACEBACK"):
        traceback.print_exception(error)
    package = os.path.dirname(__file__) + os.sep  # noqa: PTH120 - frames name their files as text
    frame = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(package)][-1]
    return (
        f"ckptflow has a bug: {type(error).__name__}: {' '.join(str(error).split())} "
        f"(at {frame.filename.removeprefix(package)}:{frame.lineno}). "
        "Please report it, with the details that CKPTFLOW_TRACEBACK=1 prints"
    )


@contextmanager
def exit_on_error(*passing: type[BaseException]) -> Iterator[None]:
    """End a command with one message and its exit status in place of a traceback. The caller handles `passing`."""
    passing += (SystemExit, GeneratorExit)
    try:
        with own_errors():
            yield
    except passing:
        raise
    except CkptflowError as error:
        message, status = str(error), error.exit_status
    except KeyboardInterrupt:
        message, status = "interrupted", INTERRUPTED_STATUS
    except BaseException as error:  # a panic in a Rust library is no Exception
        message, status = _describe_bug(error), BUG_STATUS
    else:
        return
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)


def unknown(kind: str, word: object, choices: Iterable[str]) -> InputError:
    """The error for a name that is not among the choices. It suggests one only if the name is a slip of that one."""
    from difflib import get_close_matches

    names, typed = list(choices), str(word).lower()
    nearest = get_close_matches(typed, [name for name in names if abs(len(name) - len(typed)) <= 2], n=1, cutoff=0.75)
    hint = f"did you mean {nearest[0]!r}? " if nearest else ""
    return InputError(f"unknown {kind} {word!r}; {hint}Choose from: {', '.join(names)}")


def some(names: Iterable[object], most: int = 4) -> str:
    """A list short enough for a message."""
    words = [str(name) for name in names]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest
