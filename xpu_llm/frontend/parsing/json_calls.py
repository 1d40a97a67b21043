"""Reads calls written as `{"name": ..., "arguments": {...}}`, alone or in a list."""

from xpu_llm.frontend.parsing.cursor import Cursor, Sink, Waits, discard
from xpu_llm.frontend.parsing.json_text import QUOTES, as_json, copy_value, dumps, read_string
from xpu_llm.frontend.parsing.reply import Reply

_UNFINISHED = "{"  # clients would run a call whose arguments are "" or "{}"

_ARGUMENT_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("name", "type", "id")


def read_calls(reply: Reply, *, is_marked: bool) -> Waits[bool]:
    """Returns whether a call was read. Without a marker before it, an object may be an ordinary answer."""
    cursor = reply.cursor
    yield from cursor.space()
    is_list = yield from cursor.skip("[")
    found = False
    while True:
        yield from cursor.space()
        if not ((yield from cursor.skip("{")) and (yield from _CallObject(reply, is_marked).read())):
            break
        found = True
        yield from cursor.space()
        yield from cursor.skip(",")
    if found and is_list:
        yield from reply.skip_markup("]")
    return found


def copy_arguments(cursor: Cursor, write: Sink) -> Waits[bool]:
    """Writes at least one character, and returns whether the arguments were whole."""
    yield from cursor.space()
    first = yield from cursor.peek()
    if first == "{":
        return (yield from copy_value(cursor, write))
    value = None
    if first not in QUOTES:
        pieces: list[str] = []
        if (yield from copy_value(cursor, pieces.append)):
            value = "".join(pieces)
    elif (text := (yield from read_string(cursor))) is not None:
        value = as_json(text.strip() or "{}") or dumps(text)
    write("{}" if value in ("null", "[]") else value or _UNFINISHED)
    return value is not None


class _CallObject:
    def __init__(self, reply: Reply, is_marked: bool) -> None:
        self._reply = reply
        self._cursor = reply.cursor
        self._is_marked = is_marked
        self._is_answer = False
        self._is_open = False
        self._name: str | None = None
        self._early_arguments: list[str] = []
        self._has_arguments = False

    def read(self) -> Waits[bool]:
        """Starts after the opening brace, and returns whether this was a call."""
        is_whole = yield from self._read_members()
        if is_whole:
            self._open()
        if not self._is_open:
            return False
        if not self._has_arguments:
            self._reply.arguments("{}" if is_whole else _UNFINISHED)
        if is_whole:
            self._reply.claim()
        else:
            yield from self._reply.claim_if_cut()
        return True

    def _read_members(self) -> Waits[bool]:
        cursor = self._cursor
        while True:
            yield from cursor.space()
            if (yield from cursor.skip("}")):
                return True
            key = yield from read_string(cursor)
            yield from cursor.space()
            if key is None or not (yield from cursor.skip(":")):
                return False
            yield from cursor.space()
            if not (yield from self._read_value(key)):
                return False
            yield from cursor.space()
            if not (yield from cursor.skip(",")):
                # Models often lose count of the braces before a closing tag.
                return (yield from cursor.skip("}")) or (self._is_open and (yield from cursor.sees("</")))

    def _read_value(self, key: str) -> Waits[bool]:
        if key == "name" and self._name is None and (yield from self._cursor.peek()) in QUOTES:
            self._name = yield from read_string(self._cursor)
            if not self._is_marked and self._name not in self._reply.tools:
                self._give_up()
            if self._is_marked or self._has_arguments:
                self._open()
            return self._name is not None
        if key in _ARGUMENT_KEYS and not self._has_arguments:
            self._open()
            self._has_arguments = True
            write = self._reply.arguments if self._is_open else self._early_arguments.append
            return (yield from copy_arguments(self._cursor, write))
        if not (self._is_marked or self._is_open or key in _OTHER_KEYS):
            self._give_up()
        return (yield from copy_value(self._cursor, discard))

    def _open(self) -> None:
        if self._name and not (self._is_open or self._is_answer):
            self._is_open = True
            self._reply.open_call(self._name)
            self._reply.arguments("".join(self._early_arguments))

    def _give_up(self) -> None:
        """The object is still read to its end, so that nothing inside it is taken for a call."""
        self._is_answer = True
        self._reply.release()
