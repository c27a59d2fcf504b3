"""A stand-in for the Hugging Face Hub, on loopback, which serves folders as repositories."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


def _blob_id(path):
    return hashlib.sha1(path.read_bytes()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        route = re.fullmatch(r"(?:/api/models)?/(\w+/\w+)(?:/(\w+)/(\w+)/?(.*))?", path)
        name, action, revision, file = route.groups() if route else (None,) * 4
        folder = self.server.repositories.get(name)
        if folder is None:
            return self._reply(401, X_Error_Code="RepoNotFound")
        if revision not in (None, "main", COMMIT):
            return self._reply(404, X_Error_Code="RevisionNotFound")
        if action == "tree":
            entries = [
                {"type": "file", "path": str(path.relative_to(folder)), "oid": _blob_id(path)}
                | {"size": path.stat().st_size}
                for path in folder.rglob("*")
                if path.is_file()
            ]
            return self._reply(200, json.dumps(entries).encode())
        if action != "resolve":
            return self._reply(200, json.dumps({"id": name, "sha": COMMIT}).encode())
        if name in self.server.gated:
            return self._reply(401, X_Error_Code="GatedRepo")
        self.server.requested.add(file)
        content = (folder / file).read_bytes()
        return self._reply(200, content, ETag=_blob_id(folder / file), X_Repo_Commit=COMMIT)

    do_HEAD = do_GET  # noqa: N815

    def _reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.gated = set()
        self.requested = set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
