"""A server on loopback that answers the requests of the Hugging Face hub's API that orch makes."""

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
_MOST_SIBLINGS, _PAGE = 1200, 1000
_FILE = re.compile(r"/(?P<repo>.+?)/resolve/(?P<revision>[^/]+)/(?P<name>.+)")


@dataclass
class Repo:
    commits: dict = field(default_factory=dict)  # Hash -> files, oldest first.
    card: dict | None = None
    token: str | None = None  # A gated repository gives its files to this one only.
    private: bool = False


class Hub(ThreadingHTTPServer):
    def __init__(self, address="127.0.0.1"):
        super().__init__((address, 0), _Handler)
        self.repos, self.downloads, self.status, self.ranged_bytes = {}, [], None, 0
        self.cuts, self.sent_bytes = {}, 0  # By file name: how many more answers break off half-way.
        self.url = f"http://{address}:{self.server_port}"

    def push(self, repo, files, **settings):
        """A data set's name starts with `datasets/`. Returns the commit."""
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
                [{"type": "file", "path": name, "size": len(each), "oid": ""} for name, each in files.items()]
            )
        if tree := _TREE.fullmatch(path):
            return self._send_page(path, self.server.repos[tree["repo"]].commits[tree["commit"]])
        if not (known := _INFO.fullmatch(path) or _FILE.fullmatch(path)):
            return self._send(404, X_Error_Code="EntryNotFound")
        asked = known.groupdict()
        if self.server.status:
            return self._send(self.server.status)
        repo = self.server.repos.get(asked["repo"])
        if not repo or (repo.private and not self.headers["Authorization"]):
            return self._send(401, X_Error_Code="RepoNotFound")
        commit = list(repo.commits)[-1] if asked["revision"] == "main" else asked["revision"]
        if commit not in repo.commits:
            return self._send(404, X_Error_Code="RevisionNotFound")
        if "name" not in asked:
            siblings = [
                {"rfilename": name} | ({"size": len(content)} if "blobs=" in self.path else {})
                for name, content in repo.commits[commit].items()
            ]
            info = {
                "id": asked["repo"],
                "sha": commit,
                "siblings": siblings[:_MOST_SIBLINGS],
                "cardData": repo.card,
                "private": repo.private,
            }
            return self._send(200, json.dumps(info).encode())
        if repo.token and self.headers["Authorization"] != f"Bearer {repo.token}":
            return self._send(401, X_Error_Code="GatedRepo")
        if (content := repo.commits[commit].get(asked["name"])) is None:
            return self._send(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        headers = {"X_Repo_Commit": commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        if self.command == "GET" and (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            content = content[int(wanted[1]) : int(wanted[2]) + 1]
            self.server.ranged_bytes += len(content)
            return self._send(206, content, **headers)
        if self.command == "HEAD":
            return self._send(200, content, **headers)
        self.server.downloads.append(asked["name"])
        rest = re.fullmatch(r"bytes=(\d+)-", self.headers["Range"] or "")
        content = content[int(rest[1]) :] if rest else content
        self.server.cuts[asked["name"]] = cuts = self.server.cuts.get(asked["name"], 0) - 1
        count = len(content) // 2 if cuts >= 0 else len(content)
        self.server.sent_bytes += count
        return self._send(206 if rest else 200, content, count, **headers)

    do_HEAD = do_GET

    def do_POST(self):
        """Uploads, of which none is large enough for LFS."""
        path, body = urlsplit(self.path).path, self.rfile.read(int(self.headers["Content-Length"]))
        if path == "/api/validate-yaml":
            return self._send_json({})
        if path == "/api/repos/create":
            asked = json.loads(body)
            if is_new := (name := f"{asked['organization']}/{asked['name']}") not in self.server.repos:
                self.server.push(name, {}, private=asked.get("private") or asked.get("visibility") == "private")
            return self._send_json({"url": f"{self.server.url}/{name}"}, 200 if is_new else 409)
        repo, what = _WRITE.fullmatch(path).groups()
        if what == "preupload":
            files = json.loads(body)["files"]
            return self._send_json(
                {"files": [each | {"uploadMode": "regular", "shouldIgnore": False} for each in files]}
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
        entries = [{"type": "file", "path": name, "size": len(each), "oid": ""} for name, each in files.items()]
        more = (
            {"Link": f'<{self.server.url}{path}?cursor={start + _PAGE}>; rel="next"'}
            if start + _PAGE < len(files)
            else {}
        )
        self._send(200, json.dumps(entries[start : start + _PAGE]).encode(), **more)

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
    """The hub's client is pointed at a new server, with a cache of its own and none of the user's tokens."""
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
        forget_answers()


def forget_answers():
    """As a new process would."""
    from orchestrator.files import hub

    hub._listing.cache_clear()
