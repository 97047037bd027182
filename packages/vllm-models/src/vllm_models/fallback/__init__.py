"""Any decoder in Transformers, on this engine's layers.

A step's tokens pass through its code as one long sequence, which is right only if tokens meet
nowhere but in `mixers`. `probe` checks that before any weight is read, and holds the result to the
model's own forward pass. A model that fails the check runs a request at a time, in `serial`.
"""

from vllm_models.fallback.model import TransformersModel

__all__ = ["TransformersModel"]
