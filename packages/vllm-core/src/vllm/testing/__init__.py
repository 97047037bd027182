"""pytest suites that hold a plugin to the references. Subclass one, under a name that starts
with `Test`, and set the attributes that say what to check."""

import pkgutil
from typing import TYPE_CHECKING

import pytest

from vllm.api._lazy import export

pytest.register_assert_rewrite(*(f"{__name__}.{x.name}" for x in pkgutil.iter_modules(__path__)))

if TYPE_CHECKING:
    from vllm.testing.attention import AttentionRun as AttentionRun
    from vllm.testing.attention import AttentionSuite as AttentionSuite
    from vllm.testing.attention import check_attention as check_attention
    from vllm.testing.case import ModelCase as ModelCase
    from vllm.testing.case import random_checkpoint as random_checkpoint
    from vllm.testing.case import random_prompts as random_prompts
    from vllm.testing.executors import ExecutorSuite as ExecutorSuite
    from vllm.testing.models import ModelSuite as ModelSuite
    from vllm.testing.op_cases import OpCase as OpCase
    from vllm.testing.op_cases import Prepared as Prepared
    from vllm.testing.ops import OpSuite as OpSuite
    from vllm.testing.oracle import Oracle as Oracle
    from vllm.testing.parsers import ReasoningParserSuite as ReasoningParserSuite
    from vllm.testing.parsers import ToolParserSuite as ToolParserSuite
    from vllm.testing.platforms import PlatformSuite as PlatformSuite
    from vllm.testing.quantization import QuantizationSuite as QuantizationSuite
    from vllm.testing.quantization import QuantizedCase as QuantizedCase
    from vllm.testing.routes import RouteClient as RouteClient
    from vllm.testing.routes import RouteSuite as RouteSuite
    from vllm.testing.tensors import assert_rows_close as assert_rows_close
    from vllm.testing.vision import ImageOracle as ImageOracle
    from vllm.testing.vision import ImagePrompt as ImagePrompt
    from vllm.testing.vision import VisionCase as VisionCase
    from vllm.testing.vision import VisionSuite as VisionSuite
    from vllm.testing.vision import random_image as random_image
else:
    __all__, __getattr__ = export(__name__)
