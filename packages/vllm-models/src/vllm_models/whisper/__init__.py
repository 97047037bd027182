"""Whisper: an encoder hears 30 seconds of audio, and a decoder reads it by cross-attention."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vllm.api import (
    Attention,
    Batch,
    CrossAttention,
    Embedding,
    EngineConfig,
    InputProcessor,
    LayerNorm,
    Linear,
    LMHead,
    LogitsProcessor,
    MultiModalLM,
    Piece,
    Platform,
    PositionEmbedding,
    Processed,
)
from vllm_models.audio_encoder import EPS, AudioLayer, qkv_projection
from vllm_models.whisper.rules import DecodingRules
from vllm_models.whisper.tokens import FEATURE_SAMPLES, RATE, WhisperTokens
from vllm_models.whisper.transcriber import WhisperTranscriber

_FFT, _HOP = 400, 160  # In samples.


class WindowProcessor(InputProcessor):
    """Passes the samples on. Their spectrogram is made on the device."""

    modality = "audio"
    ragged, casts_floats = True, False
    batch_tokens = 12000

    def __init__(self, config: Any, settings: Mapping[str, Any]) -> None:
        super().__init__(config, settings)
        self.cross_tokens = config.max_source_positions
        self._samples = self.cross_tokens * FEATURE_SAMPLES
        self.require(sampling_rate=RATE, n_fft=_FFT, hop_length=_HOP, dither=0, padding_value=0)

    def process(self, item: np.ndarray, tokenizer: Any) -> Processed:
        if len(item) > self._samples:
            raise ValueError(
                f"it lasts {len(item) / RATE:.2f} s, and the model hears "
                f"{self._samples / RATE:g} s at a time. Cut it, or use /v1/audio/transcriptions"
            )
        return Processed([], [Piece(self.cross_tokens, {"samples": item})])

    def largest_piece(self, max_model_len: int) -> Piece:
        return Piece(self.cross_tokens, {"samples": np.zeros(self._samples, np.float32)})


class LogMel(nn.Module):
    filters: Tensor
    window: Tensor

    def __init__(self, bins: int) -> None:
        from transformers.audio_utils import mel_filter_bank

        super().__init__()
        filters = mel_filter_bank(1 + _FFT // 2, bins, 0, RATE / 2, RATE, "slaney", "slaney")
        self.register_buffer("filters", torch.tensor(filters).float(), persistent=False)
        self.register_buffer("window", torch.hann_window(_FFT), persistent=False)

    def forward(self, samples: Tensor) -> Tensor:
        """From float32 [windows, samples] to [windows, frames, bins]."""
        spectrum = torch.stft(samples, _FFT, _HOP, window=self.window, return_complex=True)
        power = torch.view_as_real(spectrum.mT[:, :-1]).square().sum(-1)
        levels = (power @ self.filters).clamp_(min=1e-10).log10_()
        return (levels.maximum(levels.amax((1, 2), keepdim=True) - 8) + 4) / 4


class Convolution(nn.Module):
    """Over three frames, and then GELU. As a matmul, on [windows, frames, features]."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs, 3))
        self.bias, self.stride = nn.Parameter(torch.empty(outputs)), stride

    def forward(self, x: Tensor) -> Tensor:
        frames = F.pad(x, (0, 0, 1, 1)).unfold(1, 3, self.stride).flatten(2)
        return F.gelu(F.linear(frames, self.weight.flatten(1), self.bias))


class WhisperEncoder(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        size, self.length = config.d_model, config.max_source_positions
        self.log_mel = LogMel(config.num_mel_bins)
        self.conv1, self.conv2 = (
            Convolution(config.num_mel_bins, size, 1),
            Convolution(size, size, 2),
        )
        self.embed_positions = nn.Embedding(self.length, size)
        layers = (AudioLayer(config, key_bias=False) for _ in range(config.encoder_layers))
        self.layers, self.layer_norm = nn.ModuleList(layers), LayerNorm(size, EPS)

    def forward(self, sounds: Sequence[Tensor]) -> Tensor:
        """To [windows, length, features]. Silence fills each window."""
        padded = [F.pad(each, (0, self.length * FEATURE_SAMPLES - len(each))) for each in sounds]
        x = self.log_mel(torch.stack(padded)).to(self.conv1.weight.dtype)
        x, residual = (self.conv2(self.conv1(x)) + self.embed_positions.weight).flatten(0, 1), None
        for layer in self.layers:
            x, residual = layer(x, residual, self.length)
        return self.layer_norm(x, residual)[0].unflatten(0, (len(sounds), -1))


class WhisperLayer(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        size, heads, inner = config.d_model, config.decoder_attention_heads, config.decoder_ffn_dim
        self.self_attn: Any = nn.Module()
        self.self_attn.qkv_proj = qkv_projection(size, key_bias=False)
        self.self_attn.attend = Attention(heads, heads, size // heads)
        self.self_attn.out_proj = Linear(size, size, bias=True)
        self.encoder_attn: Any = nn.Module()
        self.encoder_attn.q_proj = Linear(size, size, bias=True)
        kv_proj = Linear(size, {"k_proj": size, "v_proj": size}, bias=True, unbiased=["k_proj"])
        self.encoder_attn.kv_proj, length = kv_proj, config.max_source_positions
        self.encoder_attn.attend = CrossAttention(heads, size // heads, length, kv_proj)
        self.encoder_attn.out_proj = Linear(size, size, bias=True)
        self.fc1 = Linear(size, inner, bias=True, activation=config.activation_function)
        self.fc2 = Linear(inner, size, bias=True)
        self.self_attn_layer_norm = LayerNorm(size, EPS)
        self.encoder_attn_layer_norm = LayerNorm(size, EPS)
        self.final_layer_norm = LayerNorm(size, EPS)

    def forward(self, x: Tensor, residual: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        own, cross = self.self_attn, self.encoder_attn
        x, residual = self.self_attn_layer_norm(x, residual)
        x = own.out_proj(own.attend(own.qkv_proj(x), batch))
        x, residual = self.encoder_attn_layer_norm(x, residual)
        x = cross.out_proj(cross.attend(cross.q_proj(x), batch))
        x, residual = self.final_layer_norm(x, residual)
        return self.fc2(self.fc1(x)), residual


class Whisper(MultiModalLM):
    processor_classes = (WindowProcessor,)
    transcriber_class = WhisperTranscriber
    renames: ClassVar = {r"^(model\.)?decoder\.": "", r"^model\.": "", r"^proj_out\.": "lm_head."}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        size = config.d_model
        self.encoder = WhisperEncoder(config)
        self.embed_tokens = Embedding(config.vocab_size, size)
        self.embed_positions = PositionEmbedding(config.max_target_positions, size)
        self.layers = nn.ModuleList(WhisperLayer(config) for _ in range(config.decoder_layers))
        self.layer_norm = LayerNorm(size, EPS)
        self.lm_head = LMHead(self.embed_tokens, tied=config.tie_word_embeddings)

    @classmethod
    def translate_config(cls, values: dict[str, Any]) -> dict[str, Any]:
        return values | {"max_position_embeddings": values.get("max_target_positions", 448)}

    def encode_pieces(self, processor: Any, pieces: Sequence[dict[str, Any]]) -> Tensor:
        return self.encoder([piece["samples"] for piece in pieces])

    def forward(self, batch: Batch) -> Tensor:
        x, residual = self.embed_tokens(batch.token_ids), self.embed_positions(batch.positions)
        for layer in self.layers:
            x, residual = layer(x, residual, batch)
        return self.layer_norm(x, residual)[0]

    def logits_processors(self, config: EngineConfig, platform: Platform) -> list[LogitsProcessor]:
        tokens = WhisperTokens(config.model_config)
        return [DecodingRules(tokens, platform, config.scheduler_config.max_num_seqs)]
