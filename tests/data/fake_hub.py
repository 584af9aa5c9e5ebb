"""Provides a server on loopback that answers the requests which orch makes to the Hugging Face hub's API."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

_INFO = re.compile(r"/api/(?:models/|(?=datasets/))(?P<repo>.+?)/revision/(?P<revision>.+)")
_WRITE = re.compile(r"/api/models/(?P<repo>.+?)/(?P<what>preupload|commit|tree)/main")
_TREE = re.compile(r"/api/(?:models/|(?=datasets/))(?P<repo>.+?)/tree/(?P<commit>[0-9a-f]{40})")
_MAX_SIBLINGS, _PAGE_SIZE = 1200, 1000
_FILE = re.compile(r"/(?P<repo>.+?)/resolve/(?P<revision>[^/]+)/(?P<name>.+)")


@dataclass
class Repo:
    commits: dict = field(default_factory=dict)  # This maps each commit's hash to its files, oldest first.
    card: dict | None = None
    token: str | None = None  # A gated repository gives its files only to this token.
    private: bool = False


class Hub(ThreadingHTTPServer):
    """Serves repositories from memory and records downloads.

    Setting `status` makes lookups fail with that HTTP status.
    """

    def __init__(self, address="127.0.0.1"):
        super().__init__((address, 0), _Handler)
        self.repos, self.downloads, self.status, self.ranged_bytes = {}, [], None, 0
        # `cuts` maps a file's name to how many more of its downloads break off half-way.
        self.cuts, self.sent_bytes = {}, 0
        self.url = f"http://{address}:{self.server_port}"

    def push(self, repo, files, **settings):
        """Adds a commit with these files, and returns its hash. A data set's name starts with `datasets/`."""
        files = {name: text.encode() if isinstance(text, str) else text for name, text in files.items()}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.repos.setdefault(repo, Repo(**settings)).commits[commit] = files
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if listed := _WRITE.fullmatch(path):
            *_, files = self.server.repos[listed["repo"]].commits.values()
            return self._send_json(
                [{"type": "file", "path": name, "size": len(content), "oid": ""} for name, content in files.items()]
            )
        if tree := _TREE.fullmatch(path):
            return self._send_page(path, self.server.repos[tree["repo"]].commits[tree["commit"]])
        if not (matched := _INFO.fullmatch(path) or _FILE.fullmatch(path)):
            return self._send(404, X_Error_Code="EntryNotFound")
        request = matched.groupdict()
        if self.server.status:
            return self._send(self.server.status)
        repo = self.server.repos.get(request["repo"])
        if not repo or (repo.private and not self.headers["Authorization"]):
            return self._send(401, X_Error_Code="RepoNotFound")
        commit = list(repo.commits)[-1] if request["revision"] == "main" else request["revision"]
        if commit not in repo.commits:
            return self._send(404, X_Error_Code="RevisionNotFound")
        if "name" not in request:
            siblings = [
                {"rfilename": name} | ({"size": len(content)} if "blobs=" in self.path else {})
                for name, content in repo.commits[commit].items()
            ]
            info = {
                "id": request["repo"],
                "sha": commit,
                "siblings": siblings[:_MAX_SIBLINGS],
                "cardData": repo.card,
                "private": repo.private,
            }
            return self._send(200, json.dumps(info).encode())
        if repo.token and self.headers["Authorization"] != f"Bearer {repo.token}":
            return self._send(401, X_Error_Code="GatedRepo")
        if (content := repo.commits[commit].get(request["name"])) is None:
            return self._send(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        headers = {"X_Repo_Commit": commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        if self.command == "GET" and (byte_range := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            content = content[int(byte_range[1]) : int(byte_range[2]) + 1]
            self.server.ranged_bytes += len(content)
            return self._send(206, content, **headers)
        if self.command == "HEAD":
            return self._send(200, content, **headers)
        self.server.downloads.append(request["name"])
        resumed_from = re.fullmatch(r"bytes=(\d+)-", self.headers["Range"] or "")
        content = content[int(resumed_from[1]) :] if resumed_from else content
        self.server.cuts[request["name"]] = cuts = self.server.cuts.get(request["name"], 0) - 1
        count = len(content) // 2 if cuts >= 0 else len(content)
        self.server.sent_bytes += count
        return self._send(206 if resumed_from else 200, content, count, **headers)

    do_HEAD = do_GET

    def do_POST(self):
        """Handles the creation of repositories and uploads, none of which is large enough for LFS."""
        path, body = urlsplit(self.path).path, self.rfile.read(int(self.headers["Content-Length"]))
        if path == "/api/validate-yaml":
            return self._send_json({})
        if path == "/api/repos/create":
            request = json.loads(body)
            if is_new := (name := f"{request['organization']}/{request['name']}") not in self.server.repos:
                self.server.push(name, {}, private=request.get("private") or request.get("visibility") == "private")
            return self._send_json({"url": f"{self.server.url}/{name}"}, 200 if is_new else 409)
        repo, what = _WRITE.fullmatch(path).groups()
        if what == "preupload":
            files = json.loads(body)["files"]
            return self._send_json(
                {"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in files]}
            )
        *_, files = map(dict, self.server.repos[repo].commits.values())
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        commit = self.server.push(repo, files)
        return self._send_json({"commitOid": commit, "commitUrl": f"{self.server.url}/{repo}/commit/{commit}"})

    def _send_page(self, path, files):
        start = int(parse_qs(urlsplit(self.path).query).get("cursor", [0])[0])
        entries = [{"type": "file", "path": name, "size": len(content), "oid": ""} for name, content in files.items()]
        link_header = (
            {"Link": f'<{self.server.url}{path}?cursor={start + _PAGE_SIZE}>; rel="next"'}
            if start + _PAGE_SIZE < len(files)
            else {}
        )
        self._send(200, json.dumps(entries[start : start + _PAGE_SIZE]).encode(), **link_header)

    def _send_json(self, document, status=200):
        self._send(status, json.dumps(document).encode())

    def _send(self, status, body=b"", count=None, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:count])

    def log_message(self, *_):
        pass


@contextmanager
def serving(monkeypatch, folder):
    """Yields a new hub, at which the hub's client is pointed with an empty cache and none of the user's tokens."""
    from huggingface_hub import constants

    hub = Hub()
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_TOKEN", "hf_stranger")
    monkeypatch.setenv("ORCH_CACHE", str(folder / "orch"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub"))
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.shutdown()
        hub.server_close()
        clear_listing_cache()


def clear_listing_cache():
    """Clears orch's in-memory cache of the hub's listings, as starting a new process would."""
    from orchestrator.files import hub

    hub._listing.cache_clear()
