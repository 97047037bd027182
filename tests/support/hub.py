"""A hub on this machine, which serves one folder's files under any model's name."""

import hashlib
import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

COMMIT = "0" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self, folder, token=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.token, self.port = Path(folder), token, self.server_port
        self.failures = {}  # From a part of a path to its status. 401 says that the model is gated.
        self._deaf = socket.socket()  # It doesn't listen.
        self._deaf.bind(("127.0.0.1", 0))
        self.closed_port = self._deaf.getsockname()[1]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *details):
        self.shutdown()
        self.server_close()
        self._deaf.close()

    def names(self):
        files = filter(Path.is_file, self.folder.rglob("*"))
        return [str(file.relative_to(self.folder)) for file in files]

    def answer(self, path, authorization):
        """A status, the hub's code for an error, and a body."""
        if self.token and authorization != f"Bearer {self.token}":
            return 401, "RepoNotFound", b""
        for part, status in self.failures.items():
            if part in path:
                return status, "GatedRepo" if status == 401 else "", b""
        if "/tree/" in path:
            under = path.partition("/tree/")[2].partition("/")[2]
            names = (name for name in self.names() if name.startswith(under))
            if listed := [{"type": "file", "path": x, "size": 1, "oid": COMMIT} for x in names]:
                return 200, "", json.dumps(listed).encode()
        elif path.startswith("/api/"):
            return 200, "", json.dumps({"id": "owner/model", "sha": COMMIT}).encode()
        elif (name := path.partition("/resolve/")[2].partition("/")[2]) in self.names():
            return 200, "", (self.folder / name).read_bytes()
        return 404, "EntryNotFound", b""


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = unquote(urlsplit(self.path).path)
        status, code, data = self.server.answer(path, self.headers["Authorization"])
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(data).hexdigest()}
        self.send_response(status)
        for name, value in (headers | {"X-Error-Code": code, "Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *details):
        pass


@contextmanager
def private_hub(folder, token):
    """The address of one that serves only those with `token`."""
    with Hub(folder, token) as hub:
        yield f"http://127.0.0.1:{hub.port}"
