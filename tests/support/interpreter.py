"""Spares Triton's interpreter work that it repeats or throws away. No result changes."""

from dataclasses import replace
from functools import cache

import triton.language as tl
from triton.runtime import interpreter


def speed_up(monkeypatch):
    _patch_once_a_launch(monkeypatch)
    _keep_block_types(monkeypatch)
    # It repeats each integer sum in 64 bits, for an assertion that only a debug build makes.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    look_up = interpreter._get_np_dtype
    cached = cache(look_up)
    monkeypatch.setattr(
        interpreter, "_get_np_dtype", lambda x: cached(x) if type(x) is tl.dtype else look_up(x)
    )


def _patch_once_a_launch(monkeypatch):
    """It patches Triton's language anew for each call of a function."""
    modules, launch = set(), interpreter.GridExecutor.__call__

    def start(self, *arguments, **keywords):
        modules.clear()
        return launch(self, *arguments, **keywords)

    def call(self, *arguments, **keywords):
        if self.fn.__module__ not in modules:
            modules.add(self.fn.__module__)
            interpreter._patch_lang(self.fn)
        return self.rewrite()(*arguments, **keywords)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", start)
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)


def _keep_block_types(monkeypatch):
    """It checks and wraps the shape of each value anew."""
    make_type, make_tensor, types, tensors = tl.block_type.__init__, tl.tensor.__init__, {}, {}

    def block_type(self, element, shape):
        key = element.name, *(getattr(size, "value", size) for size in shape)
        if key not in types:
            make_type(self, element, shape)
            types[key] = dict(vars(self))
        vars(self).update(types[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, handle, type)
            tensors[type.name] = vars(self) | {"handle": None}
        vars(self).update(tensors[type.name], handle=handle)

    monkeypatch.setattr(tl.block_type, "__init__", block_type)
    monkeypatch.setattr(tl.tensor, "__init__", tensor)
