"""As much of the Hugging Face hub as a download needs, on loopback."""

import json
from contextlib import contextmanager, suppress
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread


class Hub(ThreadingHTTPServer):
    """Serves each folder of `repos` under its id. A test changes the fields to make it fail."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.refusal = None  # The status and error code with which files are refused.
        self.send = lambda name, data, stream: stream.write(data)
        self.fetched = []
        self.commit = "c0ffee00" * 5
        self.tags = {"v1": "0badcafe" * 5}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        repo, name = "/".join(parts[:2]), "/".join(parts[4:])
        if (folder := self.server.repos.get(repo)) is None:
            self._answer(401, {"X-Error-Code": "RepoNotFound"})
        elif self.path.startswith("/api/"):
            files = [
                {"rfilename": file.name, "size": file.stat().st_size} for file in folder.iterdir()
            ]
            listing = json.dumps(
                {"id": repo, "sha": self.server.commit, "siblings": files}
            ).encode()
            self._answer(200, {"Content-Length": len(listing)})
            self.wfile.write(listing)
        elif self.server.refusal:
            status, code = self.server.refusal
            self._answer(status, {"X-Error-Code": code})
        else:
            self._file(parts[3], name, (folder / name).read_bytes())

    def do_HEAD(self):
        self.do_GET()

    def _file(self, revision, name, data):
        commit = self.server.tags.get(revision, self.server.commit)
        tags = {"X-Repo-Commit": commit, "ETag": sha1(data).hexdigest()}
        self._answer(200, tags | {"Content-Length": len(data)})
        if self.command == "GET":
            self.server.fetched.append(name)
            with suppress(ConnectionError):
                self.server.send(name, data, self.wfile)

    def _answer(self, status, headers):
        self.send_response(status)
        for name, value in ({"Content-Length": 0} | headers).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def running_hub():
    with Hub() as hub:
        Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
