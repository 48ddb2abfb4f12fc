"""The names of repos that results go to."""

import re

from ckptflow.errors import InputError
from ckptflow.records.card import REPO


def check_repo_name(name: str) -> None:
    if not re.fullmatch(REPO, name):
        raise InputError(
            f"{name!r} is not a Hub repo name; write NAMESPACE/NAME, each of up to 96 letters, digits, '_', '-' "
            "and '.', with no '-' or '.' at either end or doubled, and no '.git' at the end"
        )
