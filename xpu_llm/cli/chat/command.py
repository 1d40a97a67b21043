"""xpu-llm chat: talk to a running server, or to a model that is served for as long as the chat lasts."""

import re
import secrets
from collections.abc import Sequence
from contextlib import ExitStack, closing

from xpu_llm.cli.chat.client import ChatClient
from xpu_llm.cli.chat.server import own_server
from xpu_llm.cli.chat.session import Session
from xpu_llm.cli.parser import Parser, argument_type
from xpu_llm.launch.settings.args import PlanArgs, ServerArgs
from xpu_llm.launch.settings.checks import number, whole_number
from xpu_llm.launch.settings.flag import flags_of

_DEFAULT_URL = "http://127.0.0.1:8000"
_URL = re.compile(r"https?://.*|(localhost|[0-9.]+|\[[0-9a-f:]+\]):[0-9]+(/.*)?", re.IGNORECASE)
_CHAT_OPTIONS = ("url", "system", "temperature", "max_tokens", "model", "api_key")


def run(words: Sequence[str]) -> int:
    parser = _parser()
    # The first argument and --model are one option, and a URL may come with a --model.
    options = parser.parse(["--url", *words] if words and _URL.fullmatch(words[0]) else words)
    if options.url is None and options.model and _URL.fullmatch(options.model):
        options.url, options.model = options.model, None
    server_words = list(parser.words_for(options, leave_out=_CHAT_OPTIONS))
    starts_server = options.url is None and options.model is not None
    if "--host" in server_words or "--port" in server_words:
        parser.error("--host and --port are not for a chat. Name a running server with --url.")
    if server_words and not starts_server:
        parser.error(f"{server_words[0]} is for starting a model, so it needs a model and no URL.")
    if options.api_key and not (options.api_key.isascii() and options.api_key.isprintable()):
        parser.error("The API key must be printable ASCII.")

    with ExitStack() as stack:
        url, api_key, served_name = options.url or _DEFAULT_URL, options.api_key, options.model
        if starts_server:
            api_key, served_name = secrets.token_hex(), None  # other users can reach a loopback port
            url = stack.enter_context(own_server([f"--model={options.model}", *server_words], api_key))
        client = stack.enter_context(closing(ChatClient(url, api_key, served_name)))
        return Session(client, options.system, options.temperature, options.max_tokens).run()


def _parser() -> Parser:
    parser = Parser(
        prog="xpu-llm chat",
        usage="xpu-llm chat [URL] [chat flags]\n       xpu-llm chat MODEL [chat flags] [serve's flags]",
        description="Chats with a running server, or with a model. With a URL, --model is the served name.",
    )
    flag = parser.add_argument_group("chat").add_argument
    flag("--url", help=f"a running server (default, unless a model is named: {_DEFAULT_URL})")
    flag("--system", metavar="TEXT", help="the system message")
    flag("--temperature", type=argument_type(number(0, 100, may_be_lowest=True)), help="default: the model's")
    flag(
        "--max-tokens",
        type=argument_type(whole_number(1)),
        metavar="TOKENS",
        help="per reply (default: the context)",
    )
    parser.add_flags(ServerArgs, leave_out=flags_of(PlanArgs))
    return parser
