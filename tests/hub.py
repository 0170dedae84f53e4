"""A stand-in for the Hugging Face Hub on loopback, which the real client library talks to."""

import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = "lab/toy"


class Hub:
    """One repository. `downloads` lists the files that were sent, and `slow` has the seconds that some take."""

    def __init__(self):
        self.commits, self.main, self.downloads, self.slow = {}, None, [], {}
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def push(self, folder):
        """Moves `main` to a commit of this folder, and gives the commit."""
        files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        self.main = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[self.main] = files
        return self.main

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        match = re.fullmatch(rf"(?:/api/models)?/{REPO}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        kind, revision, name = match.groups() if match else (None, "absent", None)
        commit = hub.main if revision in (None, "main") else revision
        if (files := hub.commits.get(commit)) is None:
            self._reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif kind == "tree":
            rows = [{"type": "file", "path": key, "size": len(data), "oid": _oid(data)} for key, data in files.items()]
            self._reply(200, json.dumps(rows).encode())
        elif kind != "resolve":
            info = {"id": REPO, "sha": commit, "siblings": [{"rfilename": key} for key in files]}
            self._reply(200, json.dumps(info).encode())
        elif name not in files:
            self._reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        else:
            hub.downloads += [name] * (self.command == "GET")
            headers = {"X-Repo-Commit": commit, "ETag": f'"{_oid(files[name])}"'}
            self._reply(200, files[name], headers, hub.slow.get(name, 0))

    do_HEAD = do_GET

    def _reply(self, status, body, headers=None, seconds=0):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        size = len(body) // 100 + 1
        for start in range(0, len(body) if self.command == "GET" else 0, size):
            time.sleep(seconds / 100)
            self.wfile.write(body[start : start + size])

    def log_message(self, *_):
        pass


def _oid(data):
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()
