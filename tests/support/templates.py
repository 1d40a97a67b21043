"""Small chat templates, each with habits that published ones have."""

_TOOLS = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
_JSON_CALL = '{"name": "{{ c.function.name }}", "KEY": {{ c.function.arguments | tojson }}}'
CALLS = {
    "hermes": "<tool_call>\n" + _JSON_CALL.replace("KEY", "arguments") + "\n</tool_call>",
    "llama3_json": _JSON_CALL.replace("KEY", "parameters"),
    "mistral": "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}",
    "glm45": (
        "<tool_call>{{ c.function.name }}{% for k, v in c.function.arguments | items %}"
        "<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>"
    ),
    "gemma4": (
        "<|tool_call>call:{{ c.function.name }}{{ '{' }}{% for k, v in c.function.arguments | items %}"
        '{{ k }}:<|"|>{{ v }}<|"|>{% endfor %}}<tool_call|>'
    ),
    "lfm2": (
        "<|tool_call_start|>[{{ c.function.name }}({% for k, v in c.function.arguments | items %}"
        "{{ k }}={{ v | tojson }}{% endfor %})]<|tool_call_end|>"
    ),
    "openai": (
        " to=functions.{{ c.function.name }}<|channel|>commentary json<|message|>"
        "{{ c.function.arguments | tojson }}<|call|>"
    ),
    "qwen3_coder": (
        "<tool_call>\n<function={{ c.function.name }}>\n{% for k, v in c.function.arguments | items %}"
        "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
    ),
}


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('Not like that') }}{% endif %}"


def chatml(call=CALLS["hermes"], each="", content="{{ m.content }}", first="", last=""):
    """`each` runs for each message `m`."""
    calls = "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}"
    turn = each + "<|im_start|>{{ m.role }}\n" + content + calls + "<|im_end|>\n"
    opening = "{% if add_generation_prompt %}<|im_start|>assistant\n" + last + "{% endif %}"
    return first + _TOOLS + "{% for m in messages %}" + turn + "{% endfor %}" + opening


ONE_SYSTEM_MESSAGE = refusing("m.role == 'system' and not loop.first")
# As Qwen3.5's and Qwen3.8's.
THINKER = chatml(
    CALLS["qwen3_coder"],
    ONE_SYSTEM_MESSAGE,
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}",
    refusing("reasoning_effort | default('low') not in ['low', 'medium', 'xhigh']")
    + "{% if reasoning_effort %}Effort: {{ reasoning_effort }}.{% endif %}",
    "{% if enable_thinking is not false %}<think>\n{% endif %}",
)
