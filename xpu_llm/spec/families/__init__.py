"""The families that are served. Each is a short description over the kinds of layer."""

from xpu_llm.spec.families import bert, deepseek, gemma, hybrids, llama, qwen

# By model_type, less any "_text".
FAMILIES = (
    llama.FAMILIES | qwen.FAMILIES | gemma.FAMILIES | deepseek.FAMILIES | hybrids.FAMILIES | bert.FAMILIES
)
