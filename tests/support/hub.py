"""A stand-in for the Hugging Face hub on the loopback interface, which the real client talks to."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34


class LocalHub:
    """Serves each `root/repositories/owner/name` folder as a model. `env` points a new process at it."""

    def __init__(self, root):
        self.repositories = root / "repositories"
        self.requests, self.downloads = [], []
        self.down = False  # drop every connection, as a dead network would
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        inherited = {k: v for k, v in os.environ.items() if not re.match(r"HF_|HUGGING|.*_PROXY$", k, re.I)}
        self.env = inherited | {
            "HF_ENDPOINT": f"http://127.0.0.1:{self._server.server_port}",
            "HF_HOME": str(root / "client"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "GENLOOP_CACHE": str(root / "cache"),
        }

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if hub.down:
            return
        match = re.fullmatch(r"(?:/api/models)?/([\w-]+/[\w-]+)(?:/(resolve|revision|tree)/\w+/?(.*))?", path)
        if not match or not (hub.repositories / match[1]).is_dir():
            return self._send(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        folder = hub.repositories / match[1]
        files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        hashes = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if match[2] == "resolve":
            hub.downloads += [match[3]] * (self.command == "GET")
            return self._send(200, files[match[3]], {"ETag": f'"{hashes[match[3]]}"', "X-Repo-Commit": COMMIT})
        tree = [{"type": "file", "path": name, "size": len(data), "oid": hashes[name]} for name, data in files.items()]
        info = {"id": match[1], "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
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
