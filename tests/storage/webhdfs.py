"""A WebHDFS server on loopback that keeps its files in a local folder."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import fsspec
from fsspec.implementations.webhdfs import WebHDFS


class WebHdfs(ThreadingHTTPServer):
    """As in HDFS, a rename that cannot be done is answered with 200 and ``false``."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = folder, f"fsspec-webhdfs://127.0.0.1:{self.server_port}"
        self.renames, self.failing = 0, ()  # the numbers of the renames that are to fail


@contextlib.contextmanager
def serving(folder):
    """The URL has a scheme of its own, since a running Spark would open ``webhdfs://`` itself."""
    fsspec.register_implementation("fsspec-webhdfs", WebHDFS, clobber=True)
    with WebHdfs(folder) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        path = self.server.folder / unquote(url.path).removeprefix("/webhdfs/v1").lstrip("/")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if query["op"] in ("CREATE", "APPEND") and "datanode" not in query:
            self._reply(307, b"", f"http://{self.headers['Host']}{self.path}&datanode=1")
            return
        try:
            self._reply(200, self._answer(query, path, body))
        except (FileNotFoundError, NotADirectoryError):
            missing = {"exception": "FileNotFoundException", "message": path.name}
            self._reply(404, {"RemoteException": missing})

    do_PUT = do_POST = do_DELETE = do_GET

    def _answer(self, query, path, body):
        match query["op"]:
            case "GETFILESTATUS":
                return {"FileStatus": _status(path)}
            case "LISTSTATUS":
                return {"FileStatuses": {"FileStatus": list(map(_status, path.iterdir()))}}
            case "OPEN":
                return path.read_bytes()[int(query["offset"]) :][: int(query["length"])]
            case "CREATE" | "APPEND":
                with path.open("wb" if query["op"] == "CREATE" else "ab") as file:
                    file.write(body)
            case "MKDIRS":
                path.mkdir(parents=True, exist_ok=True)
            case "DELETE":
                path.rmdir() if path.is_dir() else path.unlink()
            case "RENAME":
                target = self.server.folder / query["destination"].lstrip("/")
                self.server.renames += 1
                if target.exists() or self.server.renames in self.server.failing:
                    return {"boolean": False}
                path.rename(target)
        return {"boolean": True}

    def _reply(self, code, answer, location=None):
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(code)
        self.send_header("Content-Length", str(len(content)))
        if location:
            self.send_header("Location", location)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


def _status(path):
    kind = "DIRECTORY" if path.is_dir() else "FILE"
    return {"pathSuffix": path.name, "type": kind, "length": path.stat().st_size}
