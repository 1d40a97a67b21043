"""Puts the stand-in GPU into each process that imports torch with this folder on its path."""

import importlib.util
import sys

HOOKS = {
    "torch": "patch_torch",
    "triton.runtime.interpreter": "patch_interpreter",
    "xpu_llm.backends.triton.tiles": "patch_tiles",
}


class AfterImport:
    def find_spec(self, name, path, target=None):
        if (hook := HOOKS.pop(name, None)) is None:
            return None
        spec = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            getattr(importlib.import_module("standin_card"), hook)(module)

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, AfterImport())
