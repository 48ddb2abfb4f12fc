"""What the stage scripts share, and the lines by which their logs tell the workflow how far they are."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ckptflow.errors import exit_on_error
from ckptflow.system.process import act_as_command

DONE, PROGRESS = "done", "progress: "


@contextmanager
def stage_script(parser: ArgumentParser) -> Iterator[Namespace]:
    """A log that ends in neither an error nor `DONE` is that of a job that was killed."""
    arguments = parser.parse_args()
    act_as_command()
    with exit_on_error():
        yield arguments
    print(DONE)


def log_progress() -> Callable[[int, int], None]:
    """A callback that prints a line for every further 5% of the work."""
    logged = 0

    def log(done: int, total: int) -> None:
        nonlocal logged
        if (percent := 100 * done // max(total, 1)) >= logged + 5:
            print(f"{PROGRESS}{(logged := percent)}%", flush=True)

    return log
