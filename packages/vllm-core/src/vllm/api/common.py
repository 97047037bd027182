"""For every plugin: the resolved config, errors, and `hookimpl`."""

from typing import TYPE_CHECKING

from vllm.api._lazy import export

if TYPE_CHECKING:
    from vllm import checks as checks
    from vllm import exceptions as exceptions
    from vllm.config import CacheConfig as CacheConfig
    from vllm.config import DeviceConfig as DeviceConfig
    from vllm.config import EngineConfig as EngineConfig
    from vllm.config import LoRAConfig as LoRAConfig
    from vllm.config import MediaConfig as MediaConfig
    from vllm.config import ModelConfig as ModelConfig
    from vllm.config import ParallelConfig as ParallelConfig
    from vllm.config import PoolingConfig as PoolingConfig
    from vllm.config import RequestLimits as RequestLimits
    from vllm.config import SchedulerConfig as SchedulerConfig
    from vllm.config import SpeculativeConfig as SpeculativeConfig
    from vllm.config import StructuredOutputsConfig as StructuredOutputsConfig
    from vllm.config.handover import Handover as Handover
    from vllm.config.hub import ModelFiles as ModelFiles
    from vllm.config.sentence_transformers import SavedSettings as SavedSettings
    from vllm.exceptions import CheckpointError as CheckpointError
    from vllm.exceptions import EngineAsleepError as EngineAsleepError
    from vllm.exceptions import EngineDeadError as EngineDeadError
    from vllm.exceptions import NotEnoughMemoryError as NotEnoughMemoryError
    from vllm.exceptions import NumericalError as NumericalError
    from vllm.exceptions import PluginError as PluginError
    from vllm.exceptions import PromptTooLongError as PromptTooLongError
    from vllm.exceptions import VLLMValidationError as VLLMValidationError
    from vllm.plugins.hooks import hookimpl as hookimpl
    from vllm.plugins.registry import Claim as Claim
    from vllm.process.children import how_it_ended as how_it_ended
    from vllm.process.children import start_child as start_child
    from vllm.process.startup import importing as importing
    from vllm.process.startup import prepare_process as prepare_process
    from vllm.version import VERSION as VERSION
else:
    __all__, __getattr__ = export(__name__)
