"""What stops a check before it has compared anything."""

from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_tb

from ckptflow.errors import InputError, is_out_of_memory


class MismatchError(Exception):
    """The files can be read, but their program would refuse them, or would run another model than the source's."""


class NotRunnableError(Exception):
    """transformers cannot run this kind of model here, which says nothing against the files."""


class UnreadableResultError(InputError):
    """Damage in the result's files. If ckptflow has just written them, that is a failed verification."""


def is_machines_fault(error: BaseException) -> bool:
    """Libraries report a lack of memory or threads under classes that otherwise mean bad input."""
    return isinstance(error, OSError) or is_out_of_memory(error)


def _is_raised_by_transformers(error: BaseException) -> bool:
    """It calls back into our code, so the innermost frame of either tells whose error this is.

    The frames of torch's dispatch do not count: they only pass transformers' own operations on.
    """
    frames = (frame for frame, _ in walk_tb(error.__traceback__) if not frame.f_code.co_name.startswith("__torch_"))
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames)
    owners: list[str] = [name for name in packages if name in ("ckptflow", "transformers", "huggingface_hub")]
    return owners[-1] != "ckptflow"


@contextmanager
def refusals_of_transformers(what: str) -> Iterator[None]:
    """transformers rejects a model with errors of many kinds. A bug of ours, or a lack of memory, is not one."""
    try:
        yield
    except Exception as error:
        if is_machines_fault(error) or not _is_raised_by_transformers(error):
            raise
        raise MismatchError(f"{what}: {' '.join(str(error).split())[:300]}") from error
