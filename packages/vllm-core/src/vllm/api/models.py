"""For models, quantization methods and weight loaders: layers, and how checkpoints fill them."""

from typing import TYPE_CHECKING

from vllm.api._lazy import export

if TYPE_CHECKING:
    from vllm.config.formats import ModelFormat as ModelFormat
    from vllm.config.hub import parse_json as parse_json
    from vllm.layers.attention import Attention as Attention
    from vllm.layers.attention import SharedAttention as SharedAttention
    from vllm.layers.base import BuildContext as BuildContext
    from vllm.layers.base import Layer as Layer
    from vllm.layers.batch import Batch as Batch
    from vllm.layers.batch import InputSpan as InputSpan
    from vllm.layers.cross_attention import CrossAttention as CrossAttention
    from vllm.layers.decoder import AttentionStyle as AttentionStyle
    from vllm.layers.decoder import Decoder as Decoder
    from vllm.layers.decoder import DecoderLayer as DecoderLayer
    from vllm.layers.decoder import DecoderLM as DecoderLM
    from vllm.layers.decoder import GatedMLP as GatedMLP
    from vllm.layers.decoder import SelfAttention as SelfAttention
    from vllm.layers.decoder import SparseMLP as SparseMLP
    from vllm.layers.decoder import layer_window as layer_window
    from vllm.layers.delta import DeltaRule as DeltaRule
    from vllm.layers.embedding import Embedding as Embedding
    from vllm.layers.embedding import LMHead as LMHead
    from vllm.layers.embedding import PositionEmbedding as PositionEmbedding
    from vllm.layers.experts import Experts as Experts
    from vllm.layers.experts import Router as Router
    from vllm.layers.gates import GatedAttention as GatedAttention
    from vllm.layers.gates import GatedRMSNorm as GatedRMSNorm
    from vllm.layers.gates import SigmoidGate as SigmoidGate
    from vllm.layers.linear import Linear as Linear
    from vllm.layers.linear_weights import LinearWeights as LinearWeights
    from vllm.layers.mla import MLAAttention as MLAAttention
    from vllm.layers.model import CausalLM as CausalLM
    from vllm.layers.multimodal import MultiModalLM as MultiModalLM
    from vllm.layers.norm import LayerNorm as LayerNorm
    from vllm.layers.norm import RMSNorm as RMSNorm
    from vllm.layers.parallel import ColumnParallelLinear as ColumnParallelLinear
    from vllm.layers.parallel import RowParallelLinear as RowParallelLinear
    from vllm.layers.processor import InputProcessor as InputProcessor
    from vllm.layers.processor import Piece as Piece
    from vllm.layers.processor import Processed as Processed
    from vllm.layers.processor import Video as Video
    from vllm.layers.recurrent import Convolution as Convolution
    from vllm.layers.recurrent import Recurrent as Recurrent
    from vllm.layers.recurrent import SelectiveScan as SelectiveScan
    from vllm.layers.recurrent import StateSpec as StateSpec
    from vllm.layers.relative_bias import RelativeBias as RelativeBias
    from vllm.layers.rope import MRope as MRope
    from vllm.layers.rope import Rope as Rope
    from vllm.layers.ssd import SSDScan as SSDScan
    from vllm.layers.transcriber import Heard as Heard
    from vllm.layers.transcriber import Segment as Segment
    from vllm.layers.transcriber import SpeechPrompt as SpeechPrompt
    from vllm.layers.transcriber import SpeechTask as SpeechTask
    from vllm.layers.transcriber import Transcriber as Transcriber
    from vllm.layers.transformers_processor import TransformersProcessor as TransformersProcessor
    from vllm.layers.vision import Expansion as Expansion
    from vllm.layers.vision import ImageProcessor as ImageProcessor
    from vllm.layers.vision import VisionLM as VisionLM
    from vllm.plugins.kinds import ModelRegistry as ModelRegistry
    from vllm.sharding.split import Part as Part
    from vllm.sharding.split import Partial as Partial
    from vllm.sharding.split import Shard as Shard
    from vllm.sharding.split import Sharding as Sharding
    from vllm.sharding.split import Split as Split
    from vllm.types.adapters import AdapterTargets as AdapterTargets
    from vllm.weights.files import SafetensorsLoader as SafetensorsLoader
    from vllm.weights.loader import WeightLoader as WeightLoader
    from vllm.weights.packed import PackedWeights as PackedWeights
    from vllm.weights.quantization import QuantizationMethod as QuantizationMethod
    from vllm.weights.quantization import StoredModule as StoredModule
    from vllm.weights.quantization import StoredWeight as StoredWeight
    from vllm.weights.reloading import Reloader as Reloader
    from vllm.weights.sliced import Deferred as Deferred
    from vllm.weights.sliced import Target as Target
    from vllm.weights.slots import Slots as Slots
    from vllm.weights.stacked import Stacking as Stacking
else:
    __all__, __getattr__ = export(__name__)
