"""The errors that ckptflow raises on purpose. Each message names the file, the cause and the remedy."""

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


@contextmanager
def own_errors() -> Iterator[None]:
    """Turn the operating system's errors into ours."""
    try:
        yield
    except OSError as error:
        raise ResourceError(f"{error.filename}: {error.strerror}" if error.filename else str(error)) from error


@contextmanager
def exit_on_error() -> Iterator[None]:
    """End a command with one message and its exit status in place of a traceback."""
    try:
        with own_errors():
            yield
    except CkptflowError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        print("error: interrupted", file=sys.stderr)
        sys.exit(130)


def unknown(kind: str, word: object, choices: Iterable[str]) -> InputError:
    """The error for a misspelt name, with the nearest right one."""
    from difflib import get_close_matches

    names = list(choices)
    nearest = get_close_matches(str(word).lower(), names, n=1, cutoff=0.5)
    hint = f"did you mean {nearest[0]!r}? " if nearest else ""
    return InputError(f"unknown {kind} {word!r}; {hint}Choose from: {', '.join(names)}")


def some(names: Iterable[object], most: int = 4) -> str:
    """A list short enough for a message."""
    words = [str(name) for name in names]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest
