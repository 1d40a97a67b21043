"""Which variants may compute which call, on a given device."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyopencl as cl

from xpu_llm.backends.calls import Call
from xpu_llm.backends.opencl.lowering.calls import OPS_WITH_VARIANTS, suits_dpas
from xpu_llm.backends.opencl.lowering.fusion import Chain
from xpu_llm.backends.opencl.traits import multiplies_bytes
from xpu_llm.backends.opencl.variants import DP4A, DPAS, PLAIN, Variant, emulated
from xpu_llm.backends.selfcheck.candidate import Candidate
from xpu_llm.backends.selfcheck.trials import Size
from xpu_llm.base.errors import InputError
from xpu_llm.platforms.opencl import sub_group_sizes

VARIANT_VARIABLE = "XPU_LLM_OPENCL_VARIANT"
_SUB_GROUP_EXTENSIONS = {"cl_intel_subgroups", "cl_intel_subgroups_short", "cl_khr_integer_dot_product"}
_DPAS_EXTENSION = "cl_intel_subgroup_matrix_multiply_accumulate"


@dataclass(frozen=True)
class OpenClCandidate(Candidate):
    variant: Variant = PLAIN


# For a chain, this stands for its calls one by one, each in its own variant.
LAST_RESORT = OpenClCandidate("plain OpenCL", lambda call, size: True)
FUSED = OpenClCandidate("fused", lambda call, size: isinstance(call, Chain))


def variants_of(device: cl.Device) -> list[Variant]:
    """Those beyond the plain one, the fastest first."""
    extensions, sizes = set(device.extensions.split()), [n for n in DP4A if n in sub_group_sizes(device)]
    usable, chosen = [PLAIN], []
    if extensions >= _SUB_GROUP_EXTENSIONS and sizes:
        # DPAS needs the smallest sub-group. With 16 lanes on the A-series, the product is silently dropped.
        chosen = [*[DPAS[sizes[0]]] * (_DPAS_EXTENSION in extensions), DP4A[sizes[0]]]
        if device.type & cl.device_type.CPU:  # its own dp4a is slower than ordinary multiplications
            chosen = [emulated(DP4A[sizes[-1]])]
        usable += dict.fromkeys([*chosen, *(DP4A[n] for n in sizes), *(emulated(DPAS[n]) for n in sizes)])
    if not (name := os.environ.get(VARIANT_VARIABLE, "").lower()):
        return chosen
    if (named := next((variant for variant in usable if variant.name == name), None)) is None:
        names = ", ".join(variant.name for variant in usable)
        raise InputError(f"{VARIANT_VARIABLE}={name} cannot run here. These can: {names}.")
    return [named, chosen[-1]] if named.has_dpas else [named] * (named is not PLAIN)


def candidates(variants: Sequence[Variant]) -> Iterator[OpenClCandidate]:
    """Variants compete only where they give the same bits, so that a reply does not depend on a timing."""

    def competes(call: Call, size: Size) -> bool:
        is_integer = call.op == "linear" and multiplies_bytes(call.operands["weight"].format)
        return is_integer and size.least <= 2 and not variants[0].is_emulated

    def follows(call: Call, size: Size) -> bool:
        return call.op in OPS_WITH_VARIANTS and not competes(call, size)

    yield FUSED
    for variant in variants:
        if variant.has_dpas:
            yield OpenClCandidate(variant.name, lambda call, size: suits_dpas(call), variant)
        else:
            yield OpenClCandidate(variant.name, competes, variant)
            yield OpenClCandidate(variant.name, follows, variant, tier=1)
