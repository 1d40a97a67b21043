"""Undoes oneAPI's setvars.sh for a process that imports torch's XPU build.

That build brings its own SYCL library. Triton prefers the one beside `icpx` or under ONEAPI_ROOT, and
then crashes (pytorch/pytorch#180948) or finds no headers (intel/intel-xpu-backend-for-triton#7977).
"""

import os
import sys
from collections.abc import Mapping
from pathlib import PurePath

from xpu_llm.platforms.torch_build import installed_versions

# A component's own vars.sh sets its root and not the first.
_ROOTS = (
    "ONEAPI_ROOT",
    "CMPLR_ROOT",
    "CCL_ROOT",
    "I_MPI_ROOT",
    "MKLROOT",
    "DNNLROOT",
    "TBBROOT",
    "TCM_ROOT",
    "UMF_ROOT",
)
_SEARCH_PATHS = (
    "PATH",
    "LD_LIBRARY_PATH",
    "LIBRARY_PATH",
    "CPATH",
    "C_INCLUDE_PATH",
    "CPLUS_INCLUDE_PATH",
    "PKG_CONFIG_PATH",
    "FI_PROVIDER_PATH",
)
_SHARED_PREFIXES = frozenset(map(PurePath, ("/", "/usr", "/usr/local")))


def without_oneapi(environment: Mapping[str, str]) -> dict[str, str]:
    """The user's settings stay, such as ONEAPI_DEVICE_SELECTOR, CCL_ALLREDUCE and OCL_ICD_FILENAMES."""
    result = dict(environment)
    if "+git" in installed_versions().get("torch", ""):  # built from source, against that very oneAPI
        return result
    roots = {PurePath(environment[name]) for name in _ROOTS if environment.get(name)} - _SHARED_PREFIXES
    # Intel's wheels and conda packages have their root in the Python environment.
    own = {PurePath(sys.prefix)} - _SHARED_PREFIXES

    def is_oneapis(entry: str) -> bool:
        folders = {path := PurePath(entry), *path.parents}
        return not folders & own and bool(folders & roots or "/intel/oneapi/" in f"{path}/")

    for name in (*_ROOTS, *_SEARCH_PATHS):
        if name in result:
            if kept := [entry for entry in result[name].split(os.pathsep) if not is_oneapis(entry)]:
                result[name] = os.pathsep.join(kept)
            else:
                del result[name]
    for name in ("CC", "CXX"):  # Triton builds its launchers with these
        if PurePath(result.get(name, "")).name in ("icx", "icpx"):
            del result[name]
    result.pop("ONEAPI_ROOT", None)  # Triton trusts it, wherever it points
    return result
