"""A loopback stand-in for the Hugging Face Hub: model and dataset repos, LFS but no Xet.

    with FakeHub() as hub:
        subprocess.run(command, env={**os.environ, **hub.env, "HF_HOME": home})
        assert hub.repos["tester/name"].files["config.json"] == b"{}"

The client reads HF_ENDPOINT on import; `attach` points one that is already imported here.
Any token but "invalid" belongs to `hub.account`, the user "tester". Writes and private repos need one.
A dataset is seeded as `hub.repos["datasets/org/name"]`. Trees list files only.
"""

import base64
import hashlib
import json
import re
import threading
import time
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

LFS_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".npz", ".model")
REPO, REV = r"(?P<repo>(datasets/)?[^/]+/[^/]+)", r"(?P<rev>[^/]+)"
DROP = 0  # in place of a status: close the connection unanswered
ROUTES = {  # kind -> (pattern of "METHOD path", needs a token)
    "whoami": (r"GET /api/whoami-v2", True),
    "create_repo": (r"POST /api/repos/create", True),
    "validate_yaml": (r"POST /api/validate-yaml", False),
    "info": (rf"GET /api/(models/|(?=datasets/)){REPO}(/revision/{REV})?", False),
    "auth_check": (rf"GET /api/models/{REPO}/auth-check(/write)?", True),
    "tree": (rf"GET /api/models/{REPO}/tree/{REV}(/(?P<path>.*))?", False),
    "paths_info": (rf"POST /api/models/{REPO}/paths-info/{REV}", False),
    "preupload": (rf"POST /api/models/{REPO}/preupload/{REV}", True),
    "commit": (rf"POST /api/models/{REPO}/commit/{REV}", True),
    "lfs_batch": (rf"POST /{REPO}\.git/info/lfs/objects/batch", True),
    "lfs_put": (r"PUT /lfs/(?P<path>[0-9a-f]{64})", False),
    "lfs_verify": (r"POST /lfs/verify", True),
    "resolve": (rf"(GET|HEAD) /{REPO}/resolve/{REV}/(?P<path>.+)", False),
}
Commit = namedtuple("Commit", "sha message added deleted files")  # files: the tree after it


class Refusal(Exception):
    """args: HTTP status, message, X-Error-Code."""


class Repo:
    def __init__(self, private=False, gated=False):  # gated: metadata is readable, files are not
        self.private, self.gated, self.sha = private, gated, "1" * 40
        self.files = {}  # path -> bytes, at the head of main
        self.commits = []  # oldest first; creating the repo adds none
        self.refs = {}  # branch or tag other than main -> sha
        self.writable = True

    def commit(self, add, delete=(), message=""):
        """Apply one commit and return its sha. Also the way to seed a repo for a download test."""
        self.files = {p: b for p, b in self.files.items() if p not in delete} | add
        self.sha = hashlib.sha1(repr((self.sha, [_entry(*f) for f in self.files.items()])).encode()).hexdigest()
        self.commits.append(Commit(self.sha, message, sorted(add), sorted(delete), dict(self.files)))
        return self.sha

    def at(self, revision):
        sha = self.sha if revision == "main" else self.refs.get(revision, revision)
        trees = {c.sha: c.files for c in self.commits} | {self.sha: self.files}
        if sha not in trees:
            raise Refusal(404, "Invalid rev id", "RevisionNotFound")
        return sha, trees[sha]


def _is_lfs(path, size):
    return size > 0 and (path.endswith(LFS_SUFFIXES) or size >= 10_000_000)


def _oid(path, data):
    if _is_lfs(path, len(data)):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def _entry(path, data):
    oid, size = _oid(path, data), len(data)
    lfs = {"oid": oid, "sha256": oid, "size": size, "pointerSize": 134} if _is_lfs(path, size) else None
    return {"type": "file", "path": path, "size": size, "oid": oid[:40], "lfs": lfs}


class FakeHub:
    def __init__(self):
        self.repos = {}  # repo_id -> Repo
        self.account = {"type": "user", "name": "tester", "orgs": [], "auth": {"accessToken": {"role": "write"}}}
        self.before = {}  # route kind -> function, called once before the next such request is served
        self.headers = {}  # sent with every answer
        self.uploaded_bytes = 0  # file content accepted: LFS PUTs plus files inlined in commits
        self.requests = []  # (route kind, status), in order
        self._lfs, self._failures, self._lock = {}, {}, threading.Lock()

    def fail_next(self, route_kind, status=500, times=1, served=False):
        """Fail the next `times` requests of a kind in ROUTES; if `served`, only after they have taken effect."""
        if route_kind not in ROUTES:
            raise ValueError(f"unknown route kind {route_kind!r}; choose from {sorted(ROUTES)}")
        self._failures[route_kind] = [(status, served)] * times

    def attach(self, monkeypatch, home):
        """Point this process's client here, with its caches under `home`, until `monkeypatch` is undone."""
        from huggingface_hub import constants

        settings = {
            "ENDPOINT": self.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_ASSETS_CACHE": str(home / "assets"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        for name, value in {**self.env, "HF_HOME": str(home)}.items():
            monkeypatch.setenv(name, value)

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub, self.url = self, f"http://127.0.0.1:{self._server.server_port}"
        self.env = {
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": "dummy",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exc):
        self._server.shutdown()
        self._server.server_close()


@pytest.fixture
def waits(monkeypatch):
    """The seconds of each back-off, which takes no time."""
    seconds = []
    monkeypatch.setattr(time, "sleep", seconds.append)
    return seconds


@pytest.fixture
def hub(monkeypatch, tmp_path, waits):
    with FakeHub() as server:
        server.attach(monkeypatch, tmp_path / "hf-home")
        yield server


class _Handler(BaseHTTPRequestHandler):
    def serve(self):
        self.hub, self.kind, self.repo_id, self.extra = self.server.hub, "unknown", "", {}
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.hub._lock:
            try:
                status, reply = 200, self.answer(body, *self.route())
                self.inject_failure(served=True)
            except Refusal as refusal:
                status, message, code = refusal.args  # create_repo reads "url" even from a 409
                reply = {"error": message, "url": f"{self.hub.url}/{self.repo_id}"}
                self.extra = {"X-Error-Message": ascii(message)[1:-1], "X-Error-Code": code}
            except (KeyError, ValueError, TypeError) as error:
                status, reply = 400, {"error": f"malformed request: {error!r}"}
            self.hub.requests.append((self.kind, status))
        if status == DROP:
            return
        if not isinstance(reply, bytes):
            reply, self.extra["Content-Type"] = json.dumps(reply).encode(), "application/json"
        self.send_response_only(status)
        for name, value in {**self.hub.headers, **self.extra, "Content-Length": len(reply)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else reply)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

    def inject_failure(self, served):
        failures = self.hub._failures.get(self.kind)
        if failures and failures[-1][1] == served:
            raise Refusal(failures.pop()[0], "injected failure", "")

    def route(self):
        """Set kind and repo_id, check access and return (path, query, repo, sha, files)."""
        url = urlsplit(self.path)
        matches = ((kind, re.fullmatch(route[0], f"{self.command} {url.path}")) for kind, route in ROUTES.items())
        kind, match = next(((kind, match) for kind, match in matches if match), (None, None))
        if not match:
            raise Refusal(404, f"FakeHub has no route for {self.command} {url.path}", "")
        parts = {k: unquote(v) for k, v in match.groupdict().items() if v}
        self.kind, self.repo_id = kind, parts.get("repo", "")
        self.hub.before.pop(kind, lambda: None)()
        self.inject_failure(served=False)
        has_token = self.headers.get("Authorization", "") not in ("", "Bearer invalid")
        if ROUTES[kind][1] and not has_token:
            raise Refusal(401, "Invalid credentials in Authorization header", "")
        repo = self.hub.repos.get(self.repo_id) if self.repo_id else Repo()
        if repo is None or (repo.private and not has_token):
            raise Refusal(404 if has_token else 401, "Repository not found", "RepoNotFound")
        read_only = self.hub.account["auth"]["accessToken"]["role"] == "read" or not repo.writable
        if read_only and (kind in ("create_repo", "preupload", "commit") or url.path.endswith("/auth-check/write")):
            raise Refusal(403, "You don't have the rights to write here", "")
        return parts.get("path", ""), parse_qs(url.query), repo, *repo.at(parts.get("rev", "main"))

    def answer(self, body, path, query, repo, sha, files):
        hub, ask = (
            self.hub,
            json.loads(body) if self.headers.get("Content-Type", "").endswith(("/json", "+json")) else {},
        )
        match self.kind:
            case "whoami":
                return hub.account
            case "create_repo":
                self.repo_id = f"{ask.get('organization') or 'tester'}/{ask['name']}"
                if self.repo_id in hub.repos:
                    raise Refusal(409, "You already created this model repo", "")
                hub.repos[self.repo_id] = Repo(bool(ask.get("private")) or ask.get("visibility") == "private")
                return {"url": f"{hub.url}/{self.repo_id}"}
            case "auth_check":
                return {}
            case "validate_yaml":
                return {"errors": [], "warnings": []}
            case "info":
                siblings = [
                    {"rfilename": e["path"]} | (e | {"blobId": e["oid"]} if "blobs" in query else {})
                    for e in (_entry(*f) for f in sorted(files.items()))
                ]
                return {
                    "id": self.repo_id,
                    "sha": sha,
                    "private": repo.private,
                    "gated": repo.gated and "manual",
                    "siblings": siblings,
                }
            case "tree":
                prefix, deep = path and path.rstrip("/") + "/", query.get("recursive", [""])[0].lower() == "true"
                return [
                    _entry(p, data)
                    for p, data in sorted(files.items())
                    if p.startswith(prefix) and (deep or "/" not in p[len(prefix) :])
                ]
            case "paths_info":
                return [_entry(p, files[p]) for p in (ask or parse_qs(body.decode())).get("paths", []) if p in files]
            case "preupload":
                return {
                    "files": [
                        {
                            "path": (p := f["path"]),
                            "oid": _oid(p, files[p]) if p in files else None,
                            "uploadMode": "lfs" if _is_lfs(p, f["size"]) else "regular",
                            "shouldIgnore": p.encode() in files.get(".gitignore", b"").split(),
                        }
                        for f in ask["files"]
                    ]
                }
            case "lfs_batch":
                for o in ask["objects"]:
                    if o["oid"] not in hub._lfs:  # no actions means "already stored"
                        o["actions"] = {
                            "upload": {"href": f"{hub.url}/lfs/{o['oid']}"},
                            "verify": {"href": f"{hub.url}/lfs/verify"},
                        }
                return {"transfer": "basic", "objects": ask["objects"]}
            case "lfs_put":
                if hashlib.sha256(body).hexdigest() != path:
                    raise Refusal(400, "content does not match its sha256", "")
                hub._lfs[path] = body
                hub.uploaded_bytes += len(body)
                return {}
            case "lfs_verify":
                if len(hub._lfs.get(ask["oid"], b"")) != ask["size"]:
                    raise Refusal(404, "LFS object not found", "")
                return {}
            case "commit":
                return self.commit(repo, *map(json.loads, body.splitlines()))
            case "resolve":
                if repo.gated:
                    raise Refusal(403, "Access to this model is restricted", "GatedRepo")
                if path not in files:
                    raise Refusal(404, "Entry not found", "EntryNotFound")
                self.extra = {"ETag": f'"{_oid(path, files[path])}"', "X-Repo-Commit": sha}
                return files[path]

    def commit(self, repo, header, *lines):
        if not repo.sha.startswith(header["value"].get("parentCommit", "")):
            raise Refusal(412, "A commit has happened since", "")
        inline, lfs, delete = {}, {}, set()
        for key, value in ((line["key"], line["value"]) for line in lines):
            if key == "file":
                inline[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                stored = {_oid(*file): file[1] for file in repo.files.items()} | self.hub._lfs  # a copy names the first
                lfs[value["path"]] = stored[value["oid"]]
            elif key == "deletedFile" and value["path"] in repo.files:
                delete.add(value["path"])
            else:
                raise Refusal(404, f"{key}: A file with this name doesn't exist: {value['path']}", "EntryNotFound")
        self.hub.uploaded_bytes += sum(map(len, inline.values()))
        sha = repo.commit(inline | lfs, delete, header["value"]["summary"])
        return {"commitOid": sha, "commitUrl": f"{self.hub.url}/{self.repo_id}/commit/{sha}", "pullRequestUrl": None}
