"""The hook by which plugins offer kernels."""

from collections.abc import Iterable
from itertools import chain

from vllm.ops.base import Op
from vllm.platform import Platform
from vllm.plugins.hooks import hookspec, load_hooks


class KernelHooks:
    @hookspec
    def vllm_kernels(self, platform: Platform) -> Iterable[type[Op]]:
        """Offer subclasses of ops for `platform`. Import them here, and only if they suit it."""
        return ()


def offered_kernels(platform: Platform) -> list[type[Op]]:
    return list(chain(*load_hooks(KernelHooks).vllm_kernels(platform=platform)))
