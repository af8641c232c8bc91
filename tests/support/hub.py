"""A stand-in for the Hugging Face hub on the loopback interface, which the real client talks to."""

import hashlib
import json
import os
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

_ROUTE = re.compile(r"(?:/api/models)?/([\w-]+/[\w-]+)(?:/(resolve|revision|tree)/([^/]+)/?(.*))?")


class LocalHub:
    """`env` points a new process at it, and `patch` this one."""

    def __init__(self, root):
        self.root = root
        self.repositories = root / "repositories"  # each owner/name in it is pushed when it is first asked for
        self.refs = {}  # commits, by hub id and revision
        self.commits = {}  # their files
        self.requests = []
        self.downloads = []
        self.down = False  # drop every connection, as a dead network would
        self.refusals = []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.cache = root / "client/hub"
        self._settings = {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(root / "client"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "GENLOOP_CACHE": str(root / "cache"),
        }
        inherited = {k: v for k, v in os.environ.items() if not re.match(r"HF_|HUGGING|.*_PROXY$", k, re.I)}
        self.env = inherited | self._settings

    def patch(self, monkeypatch):
        """The client reads its settings when it is imported. Its waits between attempts are skipped."""
        from huggingface_hub import close_session, constants, hf_api
        from huggingface_hub.utils import _http

        for name in os.environ.keys() - self.env.keys():
            monkeypatch.delenv(name)
        for name, value in self._settings.items():
            monkeypatch.setenv(name, value)
        settings = {
            "ENDPOINT": self.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(self.cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", self.url)
        monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(_http.time) | {"sleep": lambda seconds: None}))
        close_session()

    def push(self, folder, name="tiny/llama", revision="main"):
        """Returns the commit."""
        files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        commit = hashlib.sha1(bytes([len(self.commits)])).hexdigest()
        self.commits[commit] = files
        self.refs[name, revision] = commit
        self.refs[name, commit] = commit
        return commit

    def refuse(self, status, pattern="", code=None, times=1000):
        """Answers so many requests, of those in whose path the pattern is found, with an error."""
        self.refusals += [(pattern, status, {"X-Error-Code": code} if code else {})] * times

    def forget(self):
        """Leaves the client's cache, as if another program had filled it."""
        shutil.rmtree(self.root / "cache/hub")

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        path = urlsplit(self.path).path
        hub.requests.append(path)
        if hub.down:
            return
        for refusal in hub.refusals:
            pattern, status, headers = refusal
            if re.search(pattern, path):
                hub.refusals.remove(refusal)
                return self._send(status, b"{}", headers)
        match = _ROUTE.fullmatch(path)
        if match and (match[1], "main") not in hub.refs and (hub.repositories / match[1]).is_dir():
            hub.push(hub.repositories / match[1], match[1])
        if not match or not any(name == match[1] for name, _ in hub.refs):
            return self._send(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        commit = hub.refs.get((match[1], unquote(match[3] or "main")))
        if commit is None:
            return self._send(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        hashes = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if match[2] == "resolve":
            name = unquote(match[4])
            hub.downloads += [name] * (self.command == "GET")
            return self._send(200, files[name], {"ETag": f'"{hashes[name]}"', "X-Repo-Commit": commit})
        tree = [{"type": "file", "path": name, "size": len(data), "oid": hashes[name]} for name, data in files.items()]
        info = {"id": match[1], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        self._send(200, json.dumps(tree if match[2] == "tree" else info).encode(), {})

    do_HEAD = do_GET

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass
