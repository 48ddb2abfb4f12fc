"""Whether the user's token may write to a repo, asked without creating anything."""

from collections.abc import Sequence
from typing import Any

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

from ckptflow.errors import ResourceError, some
from ckptflow.sources import Address
from ckptflow.sources.hub_errors import LOG_IN, hub_errors
from ckptflow.sources.network import status_of, with_retries

_WRITE_PERMISSIONS = {"repo.write", "repo.contribute.write"}


def require_token(repos: Sequence[str]) -> None:
    if not get_token():
        raise ResourceError(f"uploading to {some(repos)} needs a Hub token, and there is none; {LOG_IN}")


def check_writable(repos: Sequence[str]) -> None:
    require_token(repos)
    with hub_errors(Address("hub", repos[0])):
        account = with_retries(HfApi().whoami)  # once: the Hub limits this request strictly
    if _token(account).get("role") == "read":
        raise ResourceError(f"uploading to {some(repos)} needs a write token, and this one is read-only; {LOG_IN}")
    for repo in repos:
        with hub_errors(Address("hub", repo)):
            if not _may_write(account, repo):
                raise ResourceError(
                    f"the token of {account['name']} cannot write to {repo}; "
                    f"choose another namespace, or {LOG_IN} with a token that may write there"
                )


def _token(account: dict[str, Any]) -> dict[str, Any]:
    return dict(account.get("auth", {}).get("accessToken", {}))


def _may_write(account: dict[str, Any], repo: str) -> bool:
    try:
        with_retries(lambda: HfApi().auth_check(repo, write=True))
    except HfHubHTTPError as error:
        if status_of(error) == 403:
            return False
        if isinstance(error, RepositoryNotFoundError):
            return _may_create(account, repo.partition("/")[0].lower())
        raise
    return True


def _may_create(account: dict[str, Any], namespace: str) -> bool:
    token = _token(account)
    if token.get("role") == "fineGrained":
        scopes = token.get("fineGrained", {}).get("scoped", [])
        owners = [scope["entity"] for scope in scopes if _WRITE_PERMISSIONS.intersection(scope["permissions"])]
    else:
        owners = [account, *(org for org in account.get("orgs", []) if org.get("roleInOrg") != "read")]
    return any(owner.get("name", "").lower() == namespace for owner in owners)
