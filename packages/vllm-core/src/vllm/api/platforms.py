"""For devices: what the engine needs from one."""

from typing import TYPE_CHECKING

from vllm.api._lazy import export

if TYPE_CHECKING:
    from vllm.ops.staging import Staging as Staging
    from vllm.platform import Card as Card
    from vllm.platform import Platform as Platform
    from vllm.platform import PlatformDefaults as PlatformDefaults
    from vllm.platform import StepShape as StepShape
    from vllm.sharding.group import Group as Group
else:
    __all__, __getattr__ = export(__name__)
