"""For executors and speculative methods: a step's plan, and what runs it."""

from typing import TYPE_CHECKING

from vllm.api._lazy import export

if TYPE_CHECKING:
    from vllm.cache.spec import CacheGroup as CacheGroup
    from vllm.cache.spec import CacheLayout as CacheLayout
    from vllm.cache.spec import Retention as Retention
    from vllm.cache.spec import StateMove as StateMove
    from vllm.engine.assembly import adapter_targets as adapter_targets
    from vllm.engine.executor import Executor as Executor
    from vllm.engine.local_executor import LocalExecutor as LocalExecutor
    from vllm.engine.local_executor import open_platform as open_platform
    from vllm.engine.whole_model import TokenRun as TokenRun
    from vllm.engine.whole_model import WholeModelExecutor as WholeModelExecutor
    from vllm.layers.model import load_model as load_model
    from vllm.parallel.division import check_division as check_division
    from vllm.parallel.links import STORE_TIMEOUT as STORE_TIMEOUT
    from vllm.parallel.links import Links as Links
    from vllm.parallel.runner import rank_runner as rank_runner
    from vllm.plugins.kinds import PLATFORMS as PLATFORMS
    from vllm.runner.cache import BlockTable as BlockTable
    from vllm.runner.feature import RunnerFeature as RunnerFeature
    from vllm.runner.feature import Step as Step
    from vllm.runner.peers import Peers as Peers
    from vllm.runner.runner import Runner as Runner
    from vllm.sampler.logits_processor import LogitsProcessor as LogitsProcessor
    from vllm.sampler.logits_processor import Targets as Targets
    from vllm.sampler.penalties import Penalties as Penalties
    from vllm.sampler.sampler import Sampler as Sampler
    from vllm.sampler.sampler import SamplingMetadata as SamplingMetadata
    from vllm.scheduler.plan import Admission as Admission
    from vllm.scheduler.plan import Draft as Draft
    from vllm.scheduler.plan import Spans as Spans
    from vllm.scheduler.plan import StepPlan as StepPlan
    from vllm.scheduler.plan import StepResult as StepResult
    from vllm.scheduler.plan import TokenMasks as TokenMasks
    from vllm.speculation.drafter import Drafter as Drafter
    from vllm.speculation.proposer import Proposer as Proposer
    from vllm.speculation.verifier import Verifier as Verifier
    from vllm.types.messages import TokenLogprobs as TokenLogprobs
else:
    __all__, __getattr__ = export(__name__)
