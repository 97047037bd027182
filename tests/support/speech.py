"""Tiny models of speech, sounds and films to give them, and Transformers' results for those."""

import io
import tempfile
from fractions import Fraction
from functools import cache
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

from vllm import SamplingParams

RATE = 16000
WINDOW = 2  # The seconds that the tiny Whisper hears at once.
LANGUAGES = ["en", "zh", "de"]
END, START, ENGLISH, _, GERMAN, TRANSLATE, TRANSCRIBE, _, PREVIOUS, NO_SPEECH, NO_TIMESTAMPS = (
    range(256, 267)
)
_WHISPER_TOKENS = ["endoftext", "startoftranscript", *LANGUAGES, "translate", "transcribe"]
_WHISPER_TOKENS += ["startoflm", "startofprev", "nospeech", "notimestamps"]
_QWEN_TOKENS = ["endoftext", "im_start", "im_end", "audio_start", "audio_pad", "audio_end"]
# As the published one does, it shows the system's text and the user's audio, and nothing else.
_QWEN_TEMPLATE = """\
<|im_start|>system
{% for message in messages if message.role == 'system' %}
{{- message.content if message.content is string else message.content[0].text }}
{%- endfor %}<|im_end|>
<|im_start|>user
{% for message in messages if message.content is not string %}
{%- for part in message.content if part.type == 'audio' %}
{{- '<|audio_start|><|audio_pad|><|audio_end|>' }}
{%- endfor %}
{%- endfor %}<|im_end|>
<|im_start|>assistant

"""
_FOLDERS = tempfile.TemporaryDirectory()


def _tokenizer(special, plain, **options):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: i for i, x in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([f"<|{name}|>" for name in special])
    backend.add_tokens(plain)
    end = "<|endoftext|>"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=end, pad_token=end, **options
    )


def _randomize(model):
    """So that biases matter, and the output depends on the audio."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(std=1.5 / parameter[0].numel() ** 0.5)
        else:
            parameter.data.normal_(mean=float(name.endswith("weight")), std=0.1)
    return model.eval()


def save_whisper(folder, window=WINDOW, randomize=_randomize, **sizes):
    """With the layout of Whisper's special tokens, after 256 of text."""
    stamps = [f"<|{step / 50:.2f}|>" for step in range(50 * window + 1)]
    tokenizer = _tokenizer(_WHISPER_TOKENS, stamps)
    tiny = {"d_model": 128, "vocab_size": len(tokenizer), "max_target_positions": 96}
    for side in "encoder", "decoder":
        tiny |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 160}
    ends = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], END)
    ids = {**ends, "decoder_start_token_id": START}
    config = transformers.WhisperConfig(**tiny | sizes, **ids, max_source_positions=50 * window)
    model = randomize(transformers.WhisperForConditionalGeneration(config))
    model.proj_out.weight.data[NO_TIMESTAMPS:] *= 0.3  # Or it would say little but timestamps.
    model.generation_config = transformers.GenerationConfig(
        **ids,
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": ENGLISH + i for i, code in enumerate(LANGUAGES)},
        task_to_id={"translate": TRANSLATE, "transcribe": TRANSCRIBE},
        no_timestamps_token_id=NO_TIMESTAMPS,
        prev_sot_token_id=PREVIOUS,
        max_initial_timestamp_index=10,
        # Bytes past ASCII too, so that any output is whole characters.
        suppress_tokens=[
            *range(0, 94, 3),
            *range(94, 220),
            *range(221, 256),
            *range(START, NO_TIMESTAMPS),
        ],
        begin_suppress_tokens=[220, END],
    )
    extractor = transformers.WhisperFeatureExtractor(config.num_mel_bins, chunk_length=window)
    for part in model, tokenizer, extractor:
        part.save_pretrained(folder)
    return str(folder)


@cache
def whisper():
    return save_whisper(Path(_FOLDERS.name, "whisper"))


@cache
def qwen3_asr():
    """Its encoder attends within 2 s."""
    names = {"audio_token": "pad", "audio_bos_token": "start", "audio_eos_token": "end"}
    named = {key: f"<|audio_{name}|>" for key, name in names.items()}
    tokenizer = _tokenizer(_QWEN_TOKENS, ["<asr_text>"], extra_special_tokens=named)
    audio = {"d_model": 64, "encoder_layers": 2, "encoder_attention_heads": 2}
    audio |= {"encoder_ffn_dim": 96, "downsample_hidden_size": 8, "output_dim": 128}
    text = {"hidden_size": 128, "intermediate_size": 160, "num_hidden_layers": 2, "head_dim": 64}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024}
    config = transformers.Qwen3ASRConfig(
        audio_config=audio | {"n_window_infer": 200},
        text_config=text | {"vocab_size": 272, "tie_word_embeddings": False},
        audio_token_id=tokenizer.audio_token_id,
        eos_token_id=[END, END + 2],
        pad_token_id=END,
        tie_word_embeddings=False,
    )
    folder = Path(_FOLDERS.name, "qwen3-asr")
    _randomize(transformers.Qwen3ASRForConditionalGeneration(config)).save_pretrained(folder)
    extractor = transformers.Qwen3ASRFeatureExtractor()
    transformers.Qwen3ASRProcessor(extractor, tokenizer, _QWEN_TEMPLATE).save_pretrained(folder)
    return str(folder)


def sound(seconds, seed=0, rate=RATE):
    """Tones that swell and fade."""
    rng, time = np.random.default_rng(seed), np.arange(round(seconds * rate)) / rate
    pitches, tempos = rng.uniform(200, 3000, (4, 1)), rng.uniform(1, 9, (4, 1))
    tones = np.sin(2 * np.pi * pitches * time) * np.sin(tempos * time) ** 2
    return (0.2 * tones.sum(0)).astype(np.float32)


def audio_file(samples, rate=RATE, container="wav", codec="pcm_f32le", **options):
    """`samples` is mono, or [2, samples]."""
    import av

    planes = np.ascontiguousarray(np.atleast_2d(samples), np.float32)
    layout = ["mono", "stereo"][len(planes) - 1]
    with av.open(file := io.BytesIO(), "w", format=container, options=options) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(planes, format="fltp", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def video_file(frames, fps=10, container="mp4", codec="libx264", rotation=0, **options):
    """It has a keyframe every 12 frames. `rotation` is counterclockwise, as a player applies it."""
    import av

    with av.open(file := io.BytesIO(), "w", format=container, options=options) as output:
        stream = output.add_stream(codec, rate=Fraction(fps))
        stream.height, stream.width = frames[0].shape[:2]
        stream.codec_context.gop_size = 12
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        output.mux(stream.encode(None))
    return file.getvalue()


class SpeechOracle:
    """Transformers, in float32 on the CPU."""

    def __init__(self, folder):
        self.is_whisper = transformers.AutoConfig.from_pretrained(folder).model_type == "whisper"
        if self.is_whisper:
            kind, reader = (
                transformers.WhisperForConditionalGeneration,
                transformers.WhisperFeatureExtractor,
            )
        else:
            kind, reader = (
                transformers.Qwen3ASRForConditionalGeneration,
                transformers.Qwen3ASRProcessor,
            )
        self.model = kind.from_pretrained(folder, dtype=torch.float32)
        self.processor = reader.from_pretrained(folder)

    def features(self, samples):
        return self.processor(samples, sampling_rate=RATE, return_tensors="pt").input_features

    def inputs(self, prompt):
        """Of Qwen3-ASR, for a prompt of text and one sound."""
        return self.processor(text=[prompt["prompt"]], audio=[prompt["multi_modal_data"]["audio"]])

    @torch.no_grad()
    def logprobs(self, prompt, ids):
        """After each of `ids`."""
        ids = torch.tensor([ids])
        if self.is_whisper:
            features = self.features(prompt["multi_modal_data"]["audio"])
            logits = self.model(input_features=features, decoder_input_ids=ids).logits
        else:
            given = self.inputs(prompt)
            assert given["input_ids"].equal(ids[:, : given["input_ids"].shape[1]])
            logits = self.model(
                input_ids=ids,
                input_features=given["input_features"],
                input_features_mask=given["input_features_mask"],
            ).logits
        return logits[0].log_softmax(-1)

    def check(self, llm, prompts, new_tokens=12, tolerance=1e-3):
        """Each sampled token's logprob is Transformers'."""
        params = SamplingParams(
            temperature=0, max_tokens=new_tokens, ignore_eos=True, logprobs=0, logit_bias=self._bias
        )
        outputs = llm.generate(prompts, params, use_tqdm=False)
        for prompt, output in zip(prompts, outputs, strict=True):
            (completion,), start = output.outputs, len(output.prompt_token_ids) - 1
            expected = self.logprobs(prompt, [*output.prompt_token_ids, *completion.token_ids[:-1]])
            found = [
                x[token].logprob
                for x, token in zip(completion.logprobs, completion.token_ids, strict=True)
            ]
            wanted = expected[start:].gather(1, torch.tensor(completion.token_ids)[:, None])[:, 0]
            assert len(found) == new_tokens
            torch.testing.assert_close(torch.tensor(found), wanted, atol=tolerance, rtol=0)
        return outputs

    @property
    def _bias(self):
        """Transformers would take a sampled placeholder for audio."""
        return {} if self.is_whisper else {self.model.config.audio_token_id: -100}


def whisper_prompts(count=6):
    """Of several lengths, with and without timestamps and earlier text. Two have one sound."""
    starts = [
        [START],
        [START, GERMAN, TRANSCRIBE],
        [PREVIOUS, *range(40, 75), START, ENGLISH, TRANSLATE, NO_TIMESTAMPS],
    ]
    sounds = [sound(WINDOW / (1 + i % 3), i) for i in range(count - 1)]
    return [
        {"prompt_token_ids": starts[i % 3], "multi_modal_data": {"audio": each}}
        for i, each in enumerate([*sounds, sounds[-1]])
    ]


def qwen_prompts():
    """Shorter than a chunk, of whole windows, and of several with a ragged end."""
    return [
        {
            "prompt": f"{'x' * i}<|audio_start|><|audio_pad|><|audio_end|>hi",
            "multi_modal_data": {"audio": sound(seconds, i)},
        }
        for i, seconds in enumerate([0.2, 0.77, 4, 5.31, 2.02])
    ]
