"""One file behind a URL, cached under the SHA-256 of its content so that a cached file never changes."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, Self
from urllib.parse import unquote, urlsplit

import httpx2
from huggingface_hub import constants
from tqdm import tqdm

from ckptflow.containers.sniff import refuse_placeholder
from ckptflow.errors import InputError, ResourceError
from ckptflow.records.documents import read_record, write_record
from ckptflow.sources.address import Address, check_transport
from ckptflow.sources.network import cache_folder, redact, status_of, with_retries, writing_to_cache
from ckptflow.system.locks import exclusive


class UrlFolder:
    commit, is_local = None, False
    legal: list[str] = []
    notes: list[str] = []

    def __init__(self, address: Address, memo: Path | None) -> None:
        self._address, self._pin = address, memo / f"url-{address.url_key}.json" if memo else None
        self.label = address.location
        name = PurePosixPath(unquote(urlsplit(address.location).path)).name
        self.named = name if name.strip(".") and name.isprintable() else "download"
        self.names, self.tree = {self.named}, {self.named: 0}
        self._path: Path | None = None

    def fetch(self, name: str) -> Path:
        self._path = self._path or _fetch(self._address, name, self._pin)
        return self._path

    @contextmanager
    def on_trial(self) -> Iterator[Self]:
        """Content that cannot be used, such as a login page, is not held against the server's next answer."""
        try:
            yield self
        except InputError:
            if self._path and self._pin:
                self._pin.unlink(missing_ok=True)
            raise

    def card(self) -> dict[str, Any]:
        return {}

    def parent(self) -> None:
        return None


def _fetch(address: Address, name: str, pin: Path | None) -> Path:
    cache = cache_folder() / "urls"
    partial = cache / f"{address.url_key}.partial"  # one name, so that the next run reclaims what a killed one left

    def expected() -> str | None:
        return address.sha256 or (read_record(pin, str) if pin and pin.exists() else None)

    if (sha256 := expected()) and _holds(cache / sha256 / name, sha256):  # with no lock, so a read-only cache will do
        return cache / sha256 / name
    with writing_to_cache(), exclusive(partial.with_suffix(".lock"), wait=True, transient=True):
        if (sha256 := expected()) and _holds(cache / sha256 / name, sha256):
            return cache / sha256 / name
        try:
            actual = _download(address, partial)
            _refuse_page(address, partial)
            if sha256 not in (None, actual):
                when = "as given" if address.sha256 else "as in earlier runs"
                raise InputError(
                    f"{address}: its sha256 is {actual}, not {sha256} {when}; "
                    "if the new content is right, put its digest in `sha256`"
                )
            (cache / actual).mkdir(exist_ok=True)
            partial.replace(cache / actual / name)
        finally:
            partial.unlink(missing_ok=True)
        if pin:
            write_record(pin, actual)
        return cache / actual / name


def _refuse_page(address: Address, path: Path) -> None:
    try:
        refuse_placeholder(path)
    except InputError as error:
        raise InputError(str(error).replace(str(path), str(address))) from error


def _holds(path: Path, sha256: str) -> bool:
    if not path.exists():
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == sha256


def _download(address: Address, path: Path) -> str:
    """Write the whole body to `path` and return its SHA-256."""
    client = httpx2.Client(
        follow_redirects=True,
        headers={"Accept-Encoding": "identity"},
        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        event_hooks={"request": [lambda request: check_transport(str(request.url), address.sha256)]},
    )
    try:
        with client:
            return with_retries(lambda: _stream(client, address, path))
    except httpx2.HTTPStatusError as error:
        kind = InputError if status_of(error) in (404, 410) else ResourceError
        raise kind(f"{address}: the server answered {status_of(error)} {error.response.reason_phrase}") from error
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise ResourceError(f"{address}: the download failed ({redact(error)}); check the URL and network") from error


def _stream(client: httpx2.Client, address: Address, path: Path) -> str:
    digest = hashlib.sha256()
    with client.stream("GET", address.secret_url or address.location) as response, path.open("wb") as file:
        if response.status_code != 200:
            raise httpx2.HTTPStatusError("not the whole file", request=response.request, response=response)
        # httpx2 raises on a body that ends before its length or last chunk. With neither, a cut cannot be seen.
        length = response.headers.get("Content-Length")
        if not (length or "Transfer-Encoding" in response.headers or address.sha256):
            raise InputError(f"{address}: the server gives no length, so a broken download could pass; give `sha256`")
        with tqdm(desc=address.location, total=int(length or 0), unit="B", unit_scale=True, disable=None) as progress:
            for chunk in response.iter_bytes():
                digest.update(chunk)
                progress.update(file.write(chunk))
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()
