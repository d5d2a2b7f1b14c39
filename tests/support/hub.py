"""A Hugging Face hub on loopback, with one repository whose files are those of a folder."""

import contextlib
import hashlib
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY = "owner/repo"


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.commit, self.obeys_ranges = "a" * 40, True
        self.revisions = {}  # other commits than main's: a name, to its commit and its folder
        self.sent = Counter()  # bytes, by file
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def at(self, revision):
        """The commit and its files, or None twice."""
        for name, (commit, folder) in ({"main": (self.commit, self.folder)} | self.revisions).items():
            if revision in (name, commit):
                return commit, {
                    str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()
                }
        return None, None


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        named = re.search("/(?:tree|revision|resolve)/([^/]+)", path)
        commit, files = hub.at(named[1] if named else "main")
        if not commit:
            return self._reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if path.startswith(f"/api/models/{REPOSITORY}/tree/"):
            entries = [
                {"type": "file", "path": name, "size": file.stat().st_size, "oid": _hash(file.read_bytes())}
                for name, file in files.items()
            ]
            return self._reply(200, json.dumps(entries).encode())
        if path.startswith(f"/api/models/{REPOSITORY}"):
            siblings = [{"rfilename": name} for name in files]
            return self._reply(
                200, json.dumps({"id": REPOSITORY, "sha": commit, "siblings": siblings}).encode()
            )
        if not (match := re.fullmatch(f"/{REPOSITORY}/resolve/[^/]+/(.+)", path)):
            return self._reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        if match[1] not in files:
            return self._reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        data, status = files[match[1]].read_bytes(), 200
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_hash(data)}"'}
        if hub.obeys_ranges and (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            data, status = data[int(span[1]) : int(span[2]) + 1], 206
        hub.sent[match[1]] += len(data) * (self.command == "GET")
        return self._reply(status, data, headers)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass

    def _reply(self, status, data, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        with contextlib.suppress(ConnectionError):  # a client that has its header hangs up
            self.wfile.write(data if self.command == "GET" else b"")


def _hash(data):
    return hashlib.sha1(data).hexdigest()
