"""A hub on this machine, with one private model."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


@contextmanager
def private_hub(folder, token):
    """Serves the files of `folder`, under any model's name, to those with `token`."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file, headers, data = Path(folder, self.path.rpartition("/")[2]), {}, b""
            if self.headers["Authorization"] != f"Bearer {token}":
                status, headers["X-Error-Code"] = 401, "RepoNotFound"
            elif "/resolve/" in self.path and file.is_file():
                status, data = 200, file.read_bytes()
            else:
                status, headers["X-Error-Code"] = 404, "EntryNotFound"
            headers |= {"X-Repo-Commit": "0" * 40, "ETag": hashlib.sha1(data).hexdigest()}
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(data)}).items():
                self.send_header(name, value)
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *details):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
