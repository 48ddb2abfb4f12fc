"""What every request shares: retries, messages without secrets, and our cache."""

import errno
import json
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import httpx2
import tenacity
from huggingface_hub import constants
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from ckptflow.errors import ResourceError

T = TypeVar("T")

ATTEMPTS = 5
ATTEMPTS_TO_CONNECT = 3  # no connection at all mostly means no network, which waiting does not cure
LONGEST_WAIT_SECONDS = 301  # the Hub's window, and a second to be past its end

# The client parses some replies before it looks at their status, so a gateway's error page arrives as bad JSON.
_DROPPED = (httpx2.NetworkError, httpx2.TimeoutException, httpx2.RemoteProtocolError, json.JSONDecodeError)


def cache_folder() -> Path:
    return Path(constants.HF_ASSETS_CACHE).absolute() / "ckptflow"


@contextmanager
def writing_to_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR):
            raise
        raise ResourceError(
            f"{error.filename}: {error.strerror}, so nothing can be downloaded; set HF_HOME to a writable folder"
        ) from error


def status_of(error: BaseException | None) -> int:
    """The HTTP status behind an error, or 0."""
    return getattr(getattr(error, "response", None), "status_code", 0)


def with_retries(request: Callable[[], T], also_on: int | None = None) -> T:
    """Repeat after a dropped connection, 408, 429, 5xx or the status `also_on`, waiting longer each time."""

    def is_transient(error: BaseException) -> bool:
        return isinstance(error, _DROPPED) or status_of(error) in (408, 429, also_on) or status_of(error) >= 500

    retry = tenacity.retry_if_exception(is_transient)
    return tenacity.Retrying(retry=retry, stop=_is_last, wait=_seconds_to_wait, before_sleep=_announce, reraise=True)(
        request
    )


def redact(text: object) -> str:
    """One line, with the credentials and query of any URL and any token left out."""
    line = " ".join(str(text).split())
    line = re.sub(r"(https?://)(?:[^/\s]*@)?([^?\s]*)(?:\?[^\s'\"]*)?", r"\1\2", line)
    return re.sub(r"\bhf_\w{20,}|Bearer [^'\"]+", "<token>", line)


def _error(state: tenacity.RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


def _is_last(state: tenacity.RetryCallState) -> bool:
    return state.attempt_number >= (ATTEMPTS_TO_CONNECT if isinstance(_error(state), httpx2.ConnectError) else ATTEMPTS)


def _seconds_to_wait(state: tenacity.RetryCallState) -> float:
    response = getattr(_error(state), "response", None)
    headers = response.headers if response is not None else {}
    seconds = 2.0 ** (state.attempt_number - 1)
    if (asked := headers.get("Retry-After", "")).isdecimal():
        seconds = float(asked)
    # Every answer announces the window, so it counts only when it is the reason.
    if status_of(_error(state)) == 429 and (window := parse_ratelimit_headers(headers)):
        seconds = max(float(asked) if asked.isdecimal() else 0, window.reset_in_seconds + 1)
    return min(seconds, LONGEST_WAIT_SECONDS)


def _announce(state: tenacity.RetryCallState) -> None:
    if state.upcoming_sleep > 10:
        logging.getLogger(__name__).warning("the server asks for a pause; waiting %d s", state.upcoming_sleep)


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), ()
    return True


# These log whole URLs, and those of the Hub's storage are signed.
for _name in ("httpx2", "huggingface_hub.file_download", "huggingface_hub.utils._http"):
    logging.getLogger(_name).addFilter(_redact_record)
