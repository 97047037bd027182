"""Any decoder in Transformers, on this engine's attention, linear layers and batching.

A step's tokens pass through its code as one long sequence, which is right only if attention is the
one place where tokens meet. `probe` checks that before any weight is read, and holds the result
to the model's own forward pass.
"""

from vllm_models.fallback.model import TransformersModel

__all__ = ["TransformersModel"]
