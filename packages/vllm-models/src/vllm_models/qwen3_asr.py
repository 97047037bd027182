"""Qwen3-ASR: an audio encoder's features take the place of token embeddings in Qwen3."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from vllm.api import (
    Heard,
    InputProcessor,
    LayerNorm,
    Linear,
    ModelConfig,
    MultiModalLM,
    Piece,
    Processed,
    Segment,
    SpeechPrompt,
    SpeechTask,
    Transcriber,
)
from vllm_models.audio_encoder import EPS, AudioLayer
from vllm_models.qwen import Qwen3
from vllm_models.text_half import text_config

_TEXT_TAG = "<asr_text>"  # An answer is "language English", this, and the text.
_MAX_HEADER = 32  # Tokens. With no tag by then, all of it is text.
_CONVOLVED_CHUNKS = 64  # At a time. The first convolution's output is large.


def _shrunk(size: int) -> int:
    """By the three convolutions, whose stride is 2."""
    return -(-size // 8)


class MelProcessor(InputProcessor):
    """Attention stays within windows of 8 seconds, so each is a piece."""

    modality = "audio"
    ragged = True
    batch_tokens = 8192
    batch_values = 2**23
    _max_tokens: int

    def __init__(self, config: Any, settings: Mapping[str, Any]) -> None:
        super().__init__(config, settings)
        audio, self.token_id = config.audio_config, config.audio_token_id
        around = [getattr(config, f"audio_{side}_token_id", None) for side in ("start", "end")]
        self.placeholder_ids = [x for x in (around[0], self.token_id, around[1]) if x is not None]
        self._bins, self._chunk = audio.num_mel_bins, 2 * audio.n_window  # In frames.
        self._window = audio.n_window_infer // self._chunk * self._chunk
        self.require(sampling_rate=self.sampling_rate, feature_size=self._bins)

    @classmethod
    def load(cls, model: ModelConfig) -> Self:
        loaded = super().load(model)
        loaded._max_tokens = model.max_model_len
        return loaded

    @cached_property
    def _extractor(self) -> Any:
        from transformers import Qwen3ASRFeatureExtractor

        keys = "hop_length", "n_fft", "min_length"
        given = {key: self.settings[key] for key in keys if key in self.settings}
        return Qwen3ASRFeatureExtractor(self._bins, n_window=self._chunk // 2, **given)

    def process(self, item: np.ndarray, tokenizer: Any) -> Processed:
        if (tokens := self._tokens(len(item) // self._extractor.hop_length)) > self._max_tokens:
            raise ValueError(
                f"it takes {tokens} tokens, and this model's maximum context length is "
                f"{self._max_tokens}. Send less, or use the server's /v1/audio/transcriptions"
            )
        made = self._extractor(
            item, sampling_rate=self.sampling_rate, padding=True, return_attention_mask=True
        )
        mel, frames = made["input_features"][0].numpy(), int(made["attention_mask"].sum())
        pieces = [
            self._piece(mel[:, start : start + self._window], min(frames - start, self._window))
            for start in range(0, frames, self._window)
        ]
        return Processed([self.token_id] * self._tokens(frames), pieces)

    def largest_piece(self, max_model_len: int) -> Piece:
        return self._piece(np.zeros((self._bins, self._window), np.float32), self._window)

    def _piece(self, mel: np.ndarray, frames: int) -> Piece:
        """Zeros fill its last chunk, whose features past `frames` are dropped."""
        chunks = mel.reshape(self._bins, -1, self._chunk).transpose(1, 0, 2)
        tokens = self._tokens(frames)
        return Piece(tokens, {"chunks": chunks}, {"tokens": tokens})

    def _tokens(self, frames: int) -> int:
        whole, rest = divmod(frames, self._chunk)
        return whole * _shrunk(self._chunk) + _shrunk(rest)


class AudioTower(nn.Module):
    positions: Tensor

    def __init__(self, config: Any) -> None:
        super().__init__()
        size, channels = config.d_model, config.downsample_hidden_size
        self.conv2d1 = nn.Conv2d(1, channels, 3, 2, padding=1)
        self.conv2d2 = nn.Conv2d(channels, channels, 3, 2, padding=1)
        self.conv2d3 = nn.Conv2d(channels, channels, 3, 2, padding=1)
        self.conv_out = Linear(channels * _shrunk(config.num_mel_bins), size)
        frequencies = torch.exp(-math.log(10000) / (size // 2 - 1) * torch.arange(size // 2))
        angles = torch.arange(_shrunk(2 * config.n_window))[:, None] * frequencies
        self.register_buffer(
            "positions", torch.cat([angles.sin(), angles.cos()], 1), persistent=False
        )
        layers = (AudioLayer(config, key_bias=True) for _ in range(config.encoder_layers))
        self.layers, self.ln_post = nn.ModuleList(layers), LayerNorm(size, EPS)
        self.proj1 = Linear(size, size, bias=True, activation=config.activation_function)
        self.proj2 = Linear(size, config.output_dim, bias=True)

    def forward(self, windows: Sequence[Tensor], lengths: Sequence[int]) -> list[Tensor]:
        """Each window is [chunks, bins, frames], and becomes so many features."""
        chunks = torch.cat(list(windows)).split(_CONVOLVED_CHUNKS)
        embedded = torch.cat([self._embed(each) for each in chunks]).split(list(map(len, windows)))
        rows = [each.flatten(0, 1)[:length] for each, length in zip(embedded, lengths, strict=True)]
        mask, longest = None, max(lengths)
        if min(lengths) < longest:
            present = pad_sequence([row.new_ones(len(row), dtype=torch.bool) for row in rows], True)
            mask = present[:, None, None]
        x, residual = pad_sequence(rows, batch_first=True).flatten(0, 1), None
        for layer in self.layers:
            x, residual = layer(x, residual, longest, mask)
        features = self.proj2(self.proj1(self.ln_post(x, residual)[0])).split(longest)
        return [each[:length] for each, length in zip(features, lengths, strict=True)]

    def _embed(self, chunks: Tensor) -> Tensor:
        x = chunks[:, None]
        for convolution in self.conv2d1, self.conv2d2, self.conv2d3:
            x = F.gelu(convolution(x))
        x = self.conv_out(x.permute(0, 3, 1, 2).flatten(2).flatten(0, 1).contiguous())
        return x.unflatten(0, (len(chunks), -1)) + self.positions.to(x.dtype)


class Qwen3Transcriber(Transcriber):
    def __init__(self, model: ModelConfig, tokenizer: Any) -> None:
        from transformers.models.qwen3_asr.processing_qwen3_asr import LANGUAGE_CODE_TO_NAME

        super().__init__(model, tokenizer)
        self.languages = {code: name.lower() for code, name in LANGUAGE_CODE_TO_NAME.items()}
        self._codes = {name: code for code, name in self.languages.items()}
        self._tag = tokenizer.convert_tokens_to_ids(_TEXT_TAG)

    def prompt(self, task: SpeechTask) -> SpeechPrompt:
        text = (
            f"<|im_start|>system\n{task.prompt}<|im_end|>\n<|im_start|>user\n"
            "<|audio_start|><|audio_pad|><|audio_end|><|im_end|>\n<|im_start|>assistant\n"
        )
        if task.language:
            text += f"language {self.languages[task.language].title()}{_TEXT_TAG}"
        return SpeechPrompt(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def read(self, token_ids: Sequence[int], task: SpeechTask, seconds: float) -> Heard:
        language, ids = task.language, list(token_ids)
        if language is None:
            ended = bool(ids) and ids[-1] in self.model.eos_token_ids
            if self._tag in ids:
                split = ids.index(self._tag)
                name = self.tokenizer.decode(ids[:split]).lower().replace("language", "").strip()
                language, ids = self._codes.get(name), ids[split + 1 :]
            elif not ended and len(ids) < _MAX_HEADER:
                return Heard(None, [], len(ids))
        text = [token for token in ids if token not in (self._tag, *self.model.eos_token_ids)]
        return Heard(
            language, [Segment(0, seconds, text)] if text else [], len(token_ids) - len(ids)
        )


class Qwen3ASR(Qwen3, MultiModalLM):
    """It loads Transformers' layout, and the first one, which has everything under `thinker`."""

    processor_classes = (MelProcessor,)
    transcriber_class = Qwen3Transcriber
    encoder_modules = ("audio_tower",)
    renames: ClassVar = {
        r"^thinker\.": "",
        r"^model\.language_model\.": "model.",
        r"^model\.audio_tower\.": "audio_tower.",
        r"^model\.multi_modal_projector\.linear_": "audio_tower.proj",
    }

    def __init__(self, config: Any) -> None:
        super().__init__(text_config(config))
        self.audio_tower = AudioTower(config.audio_config)

    @classmethod
    def translate_config(cls, values: dict[str, Any]) -> dict[str, Any]:
        if not (thinker := values.get("thinker_config")):
            return values
        text = thinker["text_config"] | {"model_type": "qwen3"}
        # Its M-RoPE has the same position on each axis, which makes it plain RoPE.
        for key in {"rope_scaling", "rope_parameters"} & text.keys():
            text[key] = {
                k: x
                for k, x in (text[key] or {}).items()
                if "mrope" not in k and k != "interleaved"
            } or None
        audio = thinker["audio_config"] | {"model_type": "qwen3_asr_encoder"}
        outer = {key: value for key, value in values.items() if key != "thinker_config"}
        return thinker | outer | {"text_config": text, "audio_config": audio}

    def encode_pieces(self, processor: Any, pieces: Sequence[dict[str, Any]]) -> list[Tensor]:
        return self.audio_tower([x["chunks"] for x in pieces], [x["tokens"] for x in pieces])
