"""Outside programs that some tests need."""

import os
import shutil

import pytest


def require(program):
    """The program's path. Without it the test is skipped, except in CI, where a skip would hide a broken install."""
    if path := shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin"):
        return path
    reason = f"{program} is not on PATH; .ci/run shows how to install it"
    return pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
