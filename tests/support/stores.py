"""An S3 server on loopback, seen through a proxy that records each request and misbehaves when told to."""

import contextlib
import http.client
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote

KEY, SECRET = "dummy-key", "dummy-secret"
_REFUSALS = {"fail": (500, "InternalError"), "throttle": (503, "SlowDown"), "deny": (403, "InvalidAccessKeyId")}


def client_settings(port):
    """Return an environment in which no client can find real credentials, or any host but this one."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Request(NamedTuple):
    method: str
    path: str
    query: str

    @property
    def changes(self):
        return self.method not in ("GET", "HEAD")


class Proxy(ThreadingHTTPServer):
    """`fault(request)` gives None, or what goes wrong.

    fail, throttle, deny: an error. stall: no answer. lose: it is done, but not answered. cut: half of the answer.
    """

    request_queue_size = 256

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.fault = upstream, lambda request: None
        self.log = []
        """Each request that was answered, with the size of the answer."""
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients that are killed, or tired of waiting, hang up."""

    def bytes_read(self, suffix):
        return sum(size for request, size in self.log if request.method == "GET" and request.path.endswith(suffix))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        length = int(self.headers.get("Content-Length", 0))
        body, (path, _, query) = self.rfile.read(length), self.path.partition("?")
        fault = self.server.fault(request := Request(self.command, unquote(path), query))
        self.close_connection = fault in ("stall", "lose", "cut") or len(body) < length
        if fault == "stall" or len(body) < length:
            self.rfile.read(1)
        elif fault in _REFUSALS:
            status, code = _REFUSALS[fault]
            content = f"<Error><Code>{code}</Code><Message>The proxy says no.</Message></Error>".encode()
            self._answer(status, {"Content-Length": len(content)}, content * (self.command != "HEAD"))
        else:
            status, headers, content = self._forward(body)
            self.server.log.append((request, len(content)))
            if fault != "lose":
                self._answer(status, headers, content[: len(content) // 2] if fault == "cut" else content)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def _forward(self, body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as connection:
            connection.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            answer = connection.getresponse()
            content = answer.read()
        headers = {k: v for k, v in answer.getheaders() if k not in ("Connection", "Transfer-Encoding")}
        return answer.status, {"Content-Length": len(content)} | headers, content

    def _answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        """The proxy's own `log` is enough."""
