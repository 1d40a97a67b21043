"""Ways to reshape a chat's history for a template that does not take it as it is. Each keeps all its text."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

from xpu_llm.frontend.parsing.tool_format import ToolFormat

Message = dict[str, Any]
History = list[Message]
Reshape = Callable[[History], History]

THINKING_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates read one or another


def joined(*texts: str, between: str = "\n\n") -> str:
    return between.join(filter(None, texts))


def without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def results_in_order(history: History) -> History:
    """That of their calls. Most templates show no ids, so the model can only go by the order."""
    turns: History = []
    for is_result, run in groupby(history, lambda message: message["role"] == "tool"):
        calls = turns[-1].get("tool_calls", ()) if turns and is_result else ()
        places = {call["id"]: place for place, call in enumerate(calls) if call["id"]}
        turns += sorted(run, key=lambda result: places.get(str(result.get("tool_call_id")), len(places)))
    return turns


def named_results(history: History) -> History:
    """Each call has an id, and each result its call's id and name."""
    turns: History = []
    unanswered: dict[str, str] = {}
    for index, message in enumerate(history):
        if given := message.get("tool_calls"):
            calls = [call | {"id": call["id"] or f"call_{index}_{at}"} for at, call in enumerate(given)]
            message = message | {"tool_calls": calls}
            unanswered = {call["id"]: call["function"]["name"] for call in calls}
        elif message["role"] == "tool":
            id = str(message.get("tool_call_id") or next(iter(unanswered), f"call_{index}"))
            message = {"name": unanswered.pop(id, "tool")} | message | {"tool_call_id": id}
        turns.append(message)
    return turns


def no_empty_replies(history: History) -> History:
    return [message for message in history if not _is_empty_reply(message)] or history


def thinking_in_every_reply(history: History) -> History:
    empty = dict.fromkeys(THINKING_KEYS, "")
    return [empty | message if message["role"] == "assistant" else message for message in history]


def one_system_message(history: History) -> History:
    """Later ones join a turn beside them. At the start they would change the prefix of every later prompt."""
    leading = next((at for at, message in enumerate(history) if message["role"] != "system"), len(history))
    turns = [_merged(history[:leading])] if leading else []
    for has_system, run in _runs(history[leading:]):
        if not has_system:
            turns += run
        elif hosts := [message for message in run if message["role"] != "system"]:
            texts: list[list[str]] = [[] for _ in hosts]
            at = -1
            for message in run:
                at += message["role"] != "system"
                texts[max(at, 0)].append(message["content"])
            turns += [host | {"content": joined(*own)} for host, own in zip(hosts, texts, strict=True)]
        else:
            turns.append(_merged(run) | {"role": "user"})
    return turns


def no_system_message(history: History) -> History:
    first, *rest = turns = one_system_message(history)
    if first["role"] != "system":
        return turns
    if rest and rest[0]["role"] == "user":
        return [rest[0] | {"content": joined(first["content"], rest[0]["content"])}, *rest[1:]]
    return [first | {"role": "user"}, *rest]


def text_before_calls(history: History) -> History:
    turns: History = []
    for message in history:
        if message["content"] and "tool_calls" in message:
            turns.append(without(message, "tool_calls"))
            message = without(message, *THINKING_KEYS) | {"content": ""}
        turns.append(message)
    return turns


def one_call_a_turn(history: History) -> History:
    """Each is followed by its result."""
    turns: History = []
    results: dict[str, History] = {}
    for message in reversed(named_results(history)):
        if message["role"] == "tool":
            results.setdefault(message["tool_call_id"], []).insert(0, message)
            continue
        own: History = [] if "tool_calls" in message else [message]
        for call in message.get("tool_calls", ()):
            turn = {"role": "assistant", "content": ""} if own else message
            own += [turn | {"tool_calls": [call]}, *results.pop(call["id"], ())]
        turns += reversed([*own, *_in_order(results)])
        results = {}
    return _in_order(results) + turns[::-1]


def calls_as_text(history: History, tool_format: ToolFormat) -> History:
    """As the model would write them. Their results are the user's."""
    turns: History = []
    for is_users, run in groupby(history, lambda message: message["role"] in ("user", "tool")):
        written = [_written(message, tool_format) for message in run]
        has_result = is_users and any("tool_call_id" in message for message in written)
        turns += [without(_merged(written, "\n"), "tool_call_id", "name")] if has_result else written
    return turns


def user_first(history: History) -> History:
    at = next((at for at, message in enumerate(history) if message["role"] != "system"), len(history))
    if at < len(history) and history[at]["role"] == "user":
        return history
    return [*history[:at], {"role": "user", "content": ""}, *history[at:]]


def alternating(history: History) -> History:
    turns: History = []
    for role, run in groupby(history, lambda message: message["role"]):
        same = list(run)
        turns += same if role == "tool" else [_merged(same)]
    return turns


def one_turn(history: History) -> History:
    """For what nothing else mends, after `calls_as_text`. A last reply stays, since it may be continued."""
    end = len(history) - (history[-1]["role"] == "assistant")
    text = joined(*(f"{message['role']}: {message['content']}" for message in history[:end]))
    return [{"role": "user", "content": text}, *history[end:]]


def _is_empty_reply(message: Message) -> bool:
    is_bare = message.keys().isdisjoint(("tool_calls", *THINKING_KEYS))
    return message["role"] == "assistant" and is_bare and not message["content"].strip()


def _runs(history: History) -> list[tuple[bool, History]]:
    """Of replies, and of what stands between them; each with whether it has a system message."""
    runs = [list(run) for _, run in groupby(history, lambda message: message["role"] == "assistant")]
    return [(any(message["role"] == "system" for message in run), run) for run in runs]


def _in_order(results: dict[str, History]) -> History:
    return [result for same_call in reversed(results.values()) for result in same_call]


def _written(message: Message, tool_format: ToolFormat) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": tool_format.written_result(message["content"]), "tool_call_id": ""}
    if not (functions := [call["function"] for call in message.get("tool_calls", ())]):
        return message
    calls = tool_format.written_calls([(function["name"], function["arguments"]) for function in functions])
    return without(message, "tool_calls") | {"content": joined(message["content"], calls, between="\n")}


def _merged(run: History, between: str = "\n\n") -> Message:
    message = {key: value for one in reversed(run) for key, value in one.items()}
    for key in message.keys() & {"content", *THINKING_KEYS}:
        message[key] = joined(*(one.get(key, "") for one in run), between=between)
    if "tool_calls" in message:
        message["tool_calls"] = [call for one in run for call in one.get("tool_calls", ())]
    return message
