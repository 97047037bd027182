"""All that plugins may import, in one module for each audience. Each name is here too.

A name is imported when it is first used, so that a parser needs no PyTorch and a model no HTTP
library. To add one, add its import to its audience's module. tests/kit/api.txt lists them all.
"""

from typing import TYPE_CHECKING

from vllm.api._lazy import export

if TYPE_CHECKING:
    from vllm.api.common import *  # noqa: F403
    from vllm.api.engine import *  # noqa: F403
    from vllm.api.executors import *  # noqa: F403
    from vllm.api.kernels import *  # noqa: F403
    from vllm.api.models import *  # noqa: F403
    from vllm.api.parsers import *  # noqa: F403
    from vllm.api.platforms import *  # noqa: F403
    from vllm.api.serving import *  # noqa: F403
    from vllm.api.training import *  # noqa: F403
else:
    __all__, __getattr__ = export(__name__)
