"""The Hub client's many errors, each as one line with its remedy."""

from collections.abc import Iterator
from contextlib import contextmanager

import httpx2
from huggingface_hub import errors

from ckptflow.errors import CkptflowError, InputError, ResourceError
from ckptflow.records.checkpoint import NotCachedError
from ckptflow.sources.address import Address
from ckptflow.sources.network import redact, status_of

LOG_IN = "run `hf auth login` or set HF_TOKEN"


@contextmanager
def hub_errors(address: Address) -> Iterator[None]:
    try:
        yield
    # The client reports failed transfers as RuntimeError, and refused or unparsable replies as ValueError.
    except (httpx2.HTTPError, errors.XetDownloadError, OSError, RuntimeError, ValueError) as error:
        kind, reason = _explain(address, error)
        subject = f"{address.location} is not a local path, and as {address}" if address.bare else address
        raise kind(f"{subject}: {reason}") from error


def _explain(address: Address, error: BaseException) -> tuple[type[CkptflowError], str]:
    match error:
        case errors.LocalEntryNotFoundError() | RuntimeError() if error.__cause__:
            return _explain(address, error.__cause__)
        case errors.GatedRepoError():
            return ResourceError, f"the repo is gated; ask for access on its Hub page, then {LOG_IN}"
        case errors.RepositoryNotFoundError():
            return InputError, f"no such repo on the Hub; check the name, and if it is private, {LOG_IN}"
        case errors.RevisionNotFoundError():
            revision = address.commit or address.revision
            return InputError, f"the repo has no revision {revision!r}; name one of its branches, tags or commits"
        case errors.RemoteEntryNotFoundError():
            return InputError, "no such file in the repo"
        case errors.OfflineModeIsEnabled():
            return NotCachedError, "this needs the Hub, but offline mode is on; unset HF_HUB_OFFLINE for one run"
        case httpx2.TransportError():
            return ResourceError, f"cannot reach the Hub ({redact(error)}); check the network and run again"
        case errors.HfHubHTTPError() if status_of(error) == 401:
            return ResourceError, f"the Hub does not accept the token; {LOG_IN} with a valid one"
        case errors.HfHubHTTPError():
            detail = error.server_message or error.response.reason_phrase
            return ResourceError, f"the Hub answered {status_of(error)}: {redact(detail)}"
    return ResourceError, redact(error)
