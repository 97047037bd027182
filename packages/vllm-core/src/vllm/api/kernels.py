"""For kernels and attention backends: the ops that they subclass, and their specs."""

from typing import TYPE_CHECKING

from vllm.api._lazy import export

if TYPE_CHECKING:
    from vllm.cache.spec import NULL_BLOCK as NULL_BLOCK
    from vllm.config.environment import wants_batch_invariance as wants_batch_invariance
    from vllm.ops.attention import AttentionBackend as AttentionBackend
    from vllm.ops.attention import AttentionSpec as AttentionSpec
    from vllm.ops.attention import AttentionWeights as AttentionWeights
    from vllm.ops.attention import BatchLayout as BatchLayout
    from vllm.ops.attention import rotate as rotate
    from vllm.ops.base import Op as Op
    from vllm.ops.base import OpBinder as OpBinder
    from vllm.ops.delta import DeltaRuleOp as DeltaRuleOp
    from vllm.ops.delta import DeltaRuleWeights as DeltaRuleWeights
    from vllm.ops.delta import DeltaScanOp as DeltaScanOp
    from vllm.ops.delta import KDAOp as KDAOp
    from vllm.ops.dense import ACTIVATIONS as ACTIVATIONS
    from vllm.ops.dense import ActivatedLinearOp as ActivatedLinearOp
    from vllm.ops.dense import ActivationOp as ActivationOp
    from vllm.ops.dense import GatherOp as GatherOp
    from vllm.ops.dense import LinearOp as LinearOp
    from vllm.ops.dense import NormOp as NormOp
    from vllm.ops.dense import PendingTokensOp as PendingTokensOp
    from vllm.ops.dense import ScaleOp as ScaleOp
    from vllm.ops.encoder import CrossAttentionOp as CrossAttentionOp
    from vllm.ops.encoder import EncoderAttentionOp as EncoderAttentionOp
    from vllm.ops.experts import ExpertsOp as ExpertsOp
    from vllm.ops.experts import RouteOp as RouteOp
    from vllm.ops.experts import Routing as Routing
    from vllm.ops.experts import SoftplusRouteOp as SoftplusRouteOp
    from vllm.ops.gates import GatedNormOp as GatedNormOp
    from vllm.ops.gates import SigmoidGateOp as SigmoidGateOp
    from vllm.ops.gates import SplitGatesOp as SplitGatesOp
    from vllm.ops.heads import HeadNormOp as HeadNormOp
    from vllm.ops.hyper import HyperGateOp as HyperGateOp
    from vllm.ops.hyper import HyperJoinOp as HyperJoinOp
    from vllm.ops.hyper import HyperMixOp as HyperMixOp
    from vllm.ops.lora import LORA_TILE as LORA_TILE
    from vllm.ops.lora import LoraOp as LoraOp
    from vllm.ops.lora import LoraRouting as LoraRouting
    from vllm.ops.lora import LoraWeights as LoraWeights
    from vllm.ops.mla import MLABackend as MLABackend
    from vllm.ops.mla import MLASpec as MLASpec
    from vllm.ops.mla import MLAWeights as MLAWeights
    from vllm.ops.multiply import MultiplyOp as MultiplyOp
    from vllm.ops.packing import pack_bits as pack_bits
    from vllm.ops.packing import unpack_bits as unpack_bits
    from vllm.ops.qk_norm import WideQKNormOp as WideQKNormOp
    from vllm.ops.quantized import QuantizedLinearOp as QuantizedLinearOp
    from vllm.ops.sampling import LOGIT_LIMIT as LOGIT_LIMIT
    from vllm.ops.sampling import CutoffOp as CutoffOp
    from vllm.ops.sampling import LogprobsOp as LogprobsOp
    from vllm.ops.sampling import MaskOp as MaskOp
    from vllm.ops.sampling import PenaltyOp as PenaltyOp
    from vllm.ops.sampling import SampleOp as SampleOp
    from vllm.ops.scheme import QuantScheme as QuantScheme
    from vllm.ops.sparse import IndexOp as IndexOp
    from vllm.ops.sparse import Pages as Pages
    from vllm.ops.sparse import PoolOp as PoolOp
    from vllm.ops.sparse import SparseAttentionOp as SparseAttentionOp
    from vllm.ops.sparse import StoreOp as StoreOp
    from vllm.ops.ssd import SSDOp as SSDOp
    from vllm.ops.ssd import SSDWeights as SSDWeights
    from vllm.ops.state import ConvolutionOp as ConvolutionOp
    from vllm.ops.state import ScanOp as ScanOp
    from vllm.ops.state import ScanWeights as ScanWeights
    from vllm.ops.state import StateLayout as StateLayout
    from vllm.ops.vision import GridRopeOp as GridRopeOp
    from vllm.plugins.kinds import ATTENTION_BACKENDS as ATTENTION_BACKENDS
else:
    __all__, __getattr__ = export(__name__)
