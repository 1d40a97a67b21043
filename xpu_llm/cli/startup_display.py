"""What a person sees while the server starts."""

import json
import shlex
import socket
from ipaddress import ip_address

from rich.console import Console
from rich.progress import Progress

from xpu_llm.platforms.host import in_container
from xpu_llm.spec.pooling import PoolingSpec

_QUESTION = "Why is the sky blue?"


def _example(pooling: PoolingSpec | None) -> tuple[str, dict[str, object]]:
    if pooling is None:
        return "/v1/chat/completions", {"messages": [{"role": "user", "content": _QUESTION}]}
    if pooling.is_cross_encoder:
        return "/v1/rerank", {
            "query": _QUESTION,
            "documents": ["Air scatters blue light.", "Grass is green."],
        }
    return "/v1/embeddings", {"input": _QUESTION}


class StartupDisplay:
    """A bar on a terminal, and a line per fifth in a log."""

    def __init__(
        self, listener: socket.socket, model_name: str, needs_key: bool, pooling: PoolingSpec | None
    ) -> None:
        host, port = listener.getsockname()[:2]
        self._is_shut_in = in_container() and ip_address(host).is_loopback
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self._url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._path, request = _example(pooling)
        self._request = {"model": model_name} | request
        self._needs_key = needs_key
        self._bar = Progress(console=Console(), transient=True)
        self._task = self._bar.add_task("Loading the weights", total=1)
        self._fifths_shown = -1

    def loading(self, share: float) -> None:
        if self._bar.console.is_terminal:
            self._bar.start()
            self._bar.update(self._task, completed=share)
        elif int(share * 5) > self._fifths_shown:
            self._fifths_shown = int(share * 5)
            print(f"Loading the weights: {share:.0%}", flush=True)

    def ready(self, description: str) -> None:
        self.close()
        key = " -H 'Authorization: Bearer KEY'" if self._needs_key else ""
        if self._is_shut_in:
            print("This is a container: to be reached from outside it, the server needs --host 0.0.0.0.")
        print(
            f"Ready on {self._url} ({description}). Try:\n\n"
            f"  curl {self._url}{self._path} -H 'Content-Type: application/json'{key} \\\n"
            f"    -d {shlex.quote(json.dumps(self._request))}\n\n"
            f"Or open {self._url}/ in a browser.\n",
            flush=True,
        )

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
