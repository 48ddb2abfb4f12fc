"""What the stage scripts share."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from ckptflow.errors import exit_on_error
from ckptflow.system.process import act_as_command

DONE = "done"


@contextmanager
def stage_script(parser: ArgumentParser) -> Iterator[Namespace]:
    """A log that ends in neither an error nor `DONE` is that of a job that was killed."""
    arguments = parser.parse_args()
    act_as_command()
    with exit_on_error():
        yield arguments
    print(DONE)
