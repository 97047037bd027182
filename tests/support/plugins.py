"""Installing a plugin package for the length of one test."""

import importlib
import sys
import textwrap
from contextlib import contextmanager

from vllm.plugins import general, hooks, kinds, registry
from vllm.process import startup


@contextmanager
def site(folder):
    """Gives `install(name, source, entry_points)`, which writes a package as pip would."""
    names = []

    def install(name, source, entry_points, metadata=""):
        names.append(name)
        (folder / f"{name}.py").write_text(textwrap.dedent(source))
        info = folder / f"{name}-1.0.dist-info"
        info.mkdir()
        header = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n"
        (info / "METADATA").write_text(header + metadata)
        sections = (f"[{group}]\n{entry}\n" for group, entry in entry_points.items())
        (info / "entry_points.txt").write_text("".join(sections))
        _forget()

    sys.path.insert(0, str(folder))
    try:
        yield install
    finally:
        sys.path.remove(str(folder))
        for name in names:
            sys.modules.pop(name, None)
        _forget()


def _forget():
    """As if the process were new."""
    importlib.invalidate_caches()
    for cached in registry.entry_points, general.run_plugin, startup.prepare_process:
        cached.cache_clear()
    for each in *vars(kinds).values(), hooks.HOOK_MODULES:
        if isinstance(each, registry.Registry):
            vars(each).pop("_claims", None)
