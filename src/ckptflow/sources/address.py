"""A source as users write it, parsed without the network."""

import hashlib
import os
import re
from ipaddress import ip_address
from pathlib import Path
from typing import Literal
from urllib.parse import quote, unquote, urlsplit

import msgspec

from ckptflow.errors import InputError
from ckptflow.records.card import REPO

COMMIT = r"[0-9a-f]{40}"

_REVISION = r"(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+)"
_REPO = rf"(?P<dataset>datasets/)?(?P<repo>{REPO})"
_HF_FORM = rf"{_REPO}(?:@{_REVISION})?(?:/(?P<path>.+))?"
_WEB_FORM = rf"{_REPO}(?:/(?:tree|blob|resolve|raw)/{_REVISION}(?:/(?P<path>.+))?)?"
# What trainers call their saves, and weight files: no repo's name.
_LOCAL_NAME = re.compile(
    r"(checkpoint|step|epoch|iter|global_step)[-_]?[\d*]+|.*\.(safetensors|bin|pth?|ckpt|gguf|json)"
)
_HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")


class Address(msgspec.Struct, frozen=True, omit_defaults=True):
    """`str` and `repr` are safe to print. The JSON of a URL is not: it holds `secret_url`."""

    kind: Literal["local", "hub", "url"]
    location: str  # an absolute path, ORG/REPO, or a URL without credentials and query
    path: str = ""  # a file or folder within the repo
    dataset: bool = False
    revision: str = "main"
    commit: str | None = None
    bare: bool = False  # written as ORG/REPO and not on disk, so the other kind may have been meant
    sha256: str | None = None
    secret_url: str | None = None  # the whole URL, if it has credentials or a query

    @property
    def repo_type(self) -> str:
        return "dataset" if self.dataset else "model"

    @property
    def url_key(self) -> str:
        """Names a URL's content. A query may select the file, so it counts unless `sha256` settles the matter."""
        content = self.sha256 or urlsplit(self.secret_url or "").query
        return hashlib.sha256(f"{self.location} {content}".encode()).hexdigest()

    def at(self, revision: str | None) -> str:
        """The address as text, naming this revision of a Hub repo."""
        if self.kind != "hub":
            return self.location
        repo = f"hf://{'datasets/' if self.dataset else ''}{self.location}"
        return repo + (f"@{quote(revision, safe='')}" if revision else "") + (f"/{self.path}" if self.path else "")

    def __repr__(self) -> str:
        return self.at(None if self.revision == "main" else self.revision)


def parse_address(text: str, revision: str | None = None, sha256: str | None = None) -> Address:
    address = _parse(text, revision)
    if revision is not None and address.kind == "local" and address.bare:
        return parse_address(f"hf://{text}", revision, sha256)
    if revision is not None and address.kind != "hub":
        raise InputError(f"{address}: `revision` is only for a source on the Hub; remove it")
    if sha256 is not None and address.kind != "url":
        raise InputError(f"{address}: `sha256` is only for a URL outside the Hub; remove it")
    if sha256 is not None and not re.fullmatch(r"[0-9a-fA-F]{64}", sha256):
        raise InputError(f"{address}: sha256 {sha256!r} is not 64 hexadecimal digits")
    if address.kind == "url":
        check_transport(address.location, sha256)
    return msgspec.structs.replace(address, sha256=sha256 and sha256.lower())


def check_transport(url: str, sha256: str | None) -> None:
    """Plain http can be altered on the way, so it needs a digest unless it stays on this machine."""
    parts = urlsplit(url)
    if parts.scheme == "http" and not sha256 and not _is_loopback(parts.hostname or ""):
        raise InputError(f"http://{parts.hostname} is not encrypted; use https, or give the file's `sha256`")


def _parse(text: str, revision: str | None) -> Address:
    if not text.strip() or re.search("[\0\ud800-\udfff]", text):
        raise InputError(f"{text!a} is not a source; give a path in UTF-8, hf://ORG/REPO or an https URL")
    if scheme := re.match(r"([a-zA-Z][a-zA-Z0-9+.-]*)://", text):
        match scheme[1].lower():
            case "hf":
                return _hub_address(_HF_FORM, text[scheme.end() :], revision)
            case "http" | "https":
                return _web_address(text.strip(), revision)
        raise InputError(f"{scheme[0]} sources are not supported; give a path, hf://ORG/REPO or an https URL")
    path = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 - Path.expanduser raises on `~nobody`
    if re.fullmatch(rf"{REPO}(?:@{_REVISION})?", text) and not os.path.lexists(path):
        if path.parent.is_dir() or _LOCAL_NAME.fullmatch(path.name):  # the Hub must not learn a private name
            return Address("local", str(path), bare=True)
        return msgspec.structs.replace(_hub_address(_HF_FORM, text, revision), bare=True)
    return Address("local", str(path))


def _web_address(url: str, revision: str | None) -> Address:
    try:
        parts = urlsplit(url)
        host, _ = parts.hostname, parts.port  # reading the port checks it
    except ValueError:
        host = None
    if not host:  # not echoed: in a malformed URL the password could be anywhere
        raise InputError("the URL has no valid host and port; percent-encode any /, ? or # in a password")
    if host in _HUB_HOSTS:
        return _hub_address(_WEB_FORM, parts.path.lstrip("/"), revision)
    public = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    return Address("url", public, secret_url=url if parts.query or "@" in parts.netloc else None)


def _hub_address(form: str, text: str, revision: str | None) -> Address:
    match = re.fullmatch(form, text.rstrip("/"))
    if not match or (not match["dataset"] and match["repo"].startswith("datasets/")):
        shown = re.sub(r"^[^/]*@|\?.*", "", text)
        raise InputError(f"{shown!r} is not an address on the Hub; write hf://[datasets/]ORG/REPO[@REVISION][/PATH]")
    written = match["revision"] and unquote(match["revision"])
    path = unquote(match["path"] or "") if form == _WEB_FORM else match["path"] or ""
    chosen = revision or written or "main"
    commit = chosen.lower() if re.fullmatch(COMMIT, chosen.lower()) else None
    address = Address("hub", match["repo"], path, bool(match["dataset"]), chosen, commit)
    if written and written != chosen:
        raise InputError(f"{address.at(written)}: `revision` says {revision!r}; give the revision in one place")
    return address


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
