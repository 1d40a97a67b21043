"""A plan in words."""

from xpu_llm.memory.planner import Plan
from xpu_llm.memory.suggestions import suggestions
from xpu_llm.memory.table import Kind
from xpu_llm.spec.sizes import format_bytes


def summary(plan: Plan, name: str) -> str:
    limits = plan.limits
    lines = [
        f"{_need(plan, name)}; {_offer(plan)}.",
        _breakdown(plan),
        f"  {limits.kv_tokens} tokens of KV cache; --max-model-len {limits.max_model_len} "
        f"--max-num-seqs {limits.max_num_seqs} --max-num-batched-tokens {limits.max_num_batched_tokens}",
    ]
    context = plan.wish.model.context_length
    if plan.wish.limits.max_model_len is None and limits.max_model_len < context:
        lines.append(f"  The model allows {context} tokens of context; --max-model-len asks for more.")
    return "\n".join(lines)


def refusal(plan: Plan, name: str) -> str:
    if plan.holds_one_request:
        cause = f"{_need(plan, name)}, but {_offer(plan)}"
    else:
        cause = (
            f"a KV cache of {plan.limits.kv_tokens} tokens cannot hold one request of "
            f"--max-model-len {plan.limits.max_model_len}"
        )
    lines = [f"Refused: {cause}.", _breakdown(plan)]
    if found := suggestions(plan):
        lines.append("These fit:")
        lines += [f"  {' '.join(suggestion.flags):<36}{suggestion.cost}" for suggestion in found]
    else:
        lines.append("No single setting makes it fit. Lower several, or take a smaller model.")
    return "\n".join(lines)


def _need(plan: Plan, name: str) -> str:
    return f"{name} in {plan.precision.layers.name} needs {format_bytes(plan.peak_bytes)}"


def _offer(plan: Plan) -> str:
    budget = plan.wish.budget
    if budget.bytes == budget.limit_bytes:
        return f"--memory-limit allows {format_bytes(budget.bytes)}"
    return f"this machine offers {format_bytes(budget.bytes)} (of {format_bytes(budget.available_bytes)} available)"


def _breakdown(plan: Plan) -> str:
    return "  " + "   ".join(f"{kind.value} {format_bytes(plan.bytes_of(kind))}" for kind in Kind)
