"""A stand-in for the Hugging Face hub on loopback, which serves folders and fails as it is told."""

import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import constants

from xpu_llm.checkpoint import hub as ours

HANG, CUT = "hang", "cut"


class StandInHub:
    def __init__(self, cache):
        self.cache = cache
        self.asked = []  # the method, the file's name, and whether only a part was asked for
        self.faults = {}  # by the file's name, or "*": a status, HANG or CUT
        self.is_mirror = False  # whose "not found" has no headers
        self.ended = threading.Event()
        self._commits, self._heads = {}, {}

    def publish(self, name, folder):
        files = {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
        commit = hashlib.sha1(str(len(self._commits)).encode()).hexdigest()
        self._commits[commit], self._heads[name] = files, commit
        return commit

    @property
    def env(self):
        return os.environ | {"HF_ENDPOINT": self.url, "HF_HUB_CACHE": str(self.cache)}

    def downloads(self):
        return {name for method, name, is_part in self.asked if method == "GET" and not is_part}

    def answer(self, method, path, wanted):
        """A status with headers and a body, or a fault."""
        found = re.fullmatch(r"(?:/api/models)?/(\w+/\w+)/(resolve|tree)/([^/?]+)/?([^?]*).*", unquote(path))
        if found is None:
            return 404, {}, b""
        repository, route, revision, name = found.groups()
        self.asked.append((method, name, wanted is not None))
        if fault := self.faults.get(name, self.faults.get("*")):
            return fault if fault in (HANG, CUT) else (fault, {}, b"")
        if repository not in self._heads:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        commit = self._heads[repository] if revision == "main" else revision
        if (files := self._commits.get(commit)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        headers = {"X-Repo-Commit": commit}
        if route == "tree" and (listed := [n for n in files if n.startswith(f"{name}/".lstrip("/"))]):
            entries = [{"type": "file", "path": n, "size": len(files[n]), "oid": "0"} for n in listed]
            return 200, headers, json.dumps(entries).encode()
        if name not in files:
            return 404, {} if self.is_mirror else headers | {"X-Error-Code": "EntryNotFound"}, b""
        headers["ETag"] = f'"{hashlib.sha1(files[name]).hexdigest()}"'
        if wanted:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            return 206, headers, files[name][first : last + 1]
        return 200, headers, files[name]


@contextmanager
def stand_in_hub(cache):
    """This process uses it, and others do with its `env`."""
    hub = StandInHub(cache)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            answer = hub.answer(self.command, self.path, self.headers["Range"])
            if answer == HANG:
                hub.ended.wait()
            if answer in (HANG, CUT):
                return
            status, headers, body = answer
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *words):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as patch:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # it keeps its endpoint
        patch.setattr(ours, "_PAUSES_SECONDS", (0, 0))
        try:
            yield hub
        finally:
            hub.ended.set()
            server.shutdown()
