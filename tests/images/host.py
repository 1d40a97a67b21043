"""A web server on a free loopback port, from which images are fetched."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from tests.images.pictures import disc, saved

FILE = saved(disc("red"))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        path, _, target = self.path.partition("?")
        if path == "/slow":
            self.server.go_on.wait()
        status, headers = {
            "/to": (302, {"Location": unquote(target)}),
            "/loop": (302, {"Location": "/loop"}),
            "/huge": (200, {"Content-Length": str(1 << 40)}),
            "/missing": (404, {}),
        }.get(path, (200, {}))
        with suppress(OSError):
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(FILE)
            while path == "/endless":
                self.wfile.write(bytes(1 << 20))

    def log_message(self, *arguments):
        pass


@contextmanager
def hosting():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as host:
        host.asked, host.go_on = [], threading.Event()
        host.url = f"http://127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield host
        finally:
            host.go_on.set()
            host.shutdown()
