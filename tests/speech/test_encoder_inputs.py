"""What any encoder input may do, shown on a toy model whose features are known."""

import json
import shutil
from contextlib import contextmanager
from typing import ClassVar

import numpy as np
import pytest
from PIL import Image

from support.engines import start
from support.speech import SpeechOracle, qwen3_asr, qwen_prompts, video_file
from vllm import ModelRegistry, SamplingParams
from vllm.api import InputProcessor, Piece, Processed, TransformersProcessor, VLLMValidationError
from vllm.plugins.kinds import MODELS
from vllm_models.qwen3_asr import Qwen3ASR

pytestmark = pytest.mark.thorough

BREAK, FEATURE, VIDEO = 259, 260, 261
ONE = SamplingParams(temperature=0, max_tokens=1)


class Rows(InputProcessor):
    """A feature for each pixel, with a token between rows, and text around. It can't be cut."""

    modality, token_id, placeholder_ids, atomic = "image", FEATURE, (FEATURE,), True

    def process(self, item, tokenizer):
        ids = ([FEATURE] * item.width + [BREAK]) * item.height
        piece = Piece(item.width * item.height, {"values": np.asarray(item)[..., 0].ravel()})
        return Processed([*tokenizer.encode("<asr"), *ids], [piece])

    def largest_piece(self, max_model_len):
        return Piece(1, {"values": np.zeros(1, np.uint8)})


class Frames(Rows):
    """Two features for every tenth frame."""

    modality, token_id, placeholder_ids, atomic = "video", VIDEO, (VIDEO,), False
    axes = 2

    def choose_frames(self, total_frames, fps):
        return range(0, total_frames, 10)

    def process(self, item, tokenizer):
        values = [
            np.array([index, frame.mean()])
            for index, frame in zip(item.indices, item.frames, strict=True)
        ]
        pieces = [
            Piece(2, {"values": each}, coordinates=np.array([[0, 0], [0, 4]])) for each in values
        ]
        return Processed([VIDEO, VIDEO, BREAK] * len(pieces), pieces)


class Toy(Qwen3ASR):
    processor_classes = Rows, Frames
    steps: ClassVar = []  # For each: positions, the inputs' spans, and features and coordinates.

    def encode_pieces(self, processor, pieces):
        return [piece["values"].float()[:, None].expand(-1, 129) for piece in pieces]

    def forward(self, batch):
        features = {
            int(batch.positions[first + i]): float(value)
            for first, rows in batch.features
            for i, value in enumerate(rows[:, 128])
        }
        self.steps.append(
            (batch.positions.tolist(), batch.inputs, features, batch.coordinates.tolist())
        )
        return super().forward(batch)


class Backed(TransformersProcessor):
    modality, token_id, placeholder_ids = "audio", FEATURE, (FEATURE,)

    def largest_item(self, max_model_len):
        return np.zeros(16000, np.float32)

    def pieces(self, arrays, tokens):
        return [Piece(tokens, {"mel": arrays["input_features"][0]}, {"tokens": tokens})]


class BackedModel(Qwen3ASR):
    processor_classes = (Backed,)

    def encode_pieces(self, processor, pieces):
        chunks = [piece["mel"].unflatten(1, (-1, 100)).transpose(0, 1) for piece in pieces]
        return self.audio_tower(chunks, [piece["tokens"] for piece in pieces])


@contextmanager
def started(model, tmp_path, **settings):
    ModelRegistry.register_model(model.__name__, model)
    folder = shutil.copytree(qwen3_asr(), tmp_path / "model")
    values = json.loads((folder / "config.json").read_text()) | {"architectures": [model.__name__]}
    (folder / "config.json").write_text(json.dumps(values))
    try:
        with start(folder, enforce_eager=True, **settings) as llm:
            yield llm
    finally:
        del MODELS._claims[model.__name__]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with started(Toy, tmp_path_factory.mktemp("toy"), max_num_batched_tokens=24) as llm:
        yield llm


def picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width), np.uint8))


def run(llm, prompts):
    Toy.steps.clear()
    return llm.generate(prompts, ONE, use_tqdm=False)


@pytest.mark.parametrize("seed", range(8))
def test_features_fill_their_runs_and_an_atomic_input_is_never_cut(llm, seed):
    rng = np.random.default_rng(seed)
    images = [picture(*rng.integers(1, 5, 2).tolist(), seed + i) for i in range(3)]
    ids = [token for gap in rng.integers(0, 30, 3) for token in [*[seed] * gap, FEATURE]]
    for ending in 1, 2:  # The second time, with a prefix hit.
        prompt = {"prompt_token_ids": [*ids, ending], "multi_modal_data": {"image": images}}
        (output,) = run(llm, prompt)
        places = np.flatnonzero(np.array(output.prompt_token_ids) == FEATURE).tolist()
        values = np.concatenate([np.asarray(image).ravel() for image in images]).tolist()
        wanted = {
            x: y for x, y in zip(places, values, strict=True) if x >= output.num_cached_tokens
        }
        assert {x: y for step in Toy.steps for x, y in step[2].items()} == wanted
        spans = [span.end - span.first for step in Toy.steps for span in step[1]]
        whole = [(image.width + 1) * image.height - 1 for image in images]
        assert spans == whole[len(whole) - len(spans) :]


def test_an_atomic_input_waits_for_room_beside_others(llm):
    prompts = [
        {
            "prompt_token_ids": [9] * i + [FEATURE, 9],
            "multi_modal_data": {"image": picture(4, 4, i)},
        }
        for i in range(40, 46)
    ]
    run(llm, prompts)
    assert [span.end - span.first for step in Toy.steps for span in step[1]] == [19] * 6
    with pytest.raises(VLLMValidationError, match="29 tokens, and max_num_batched_tokens is 24"):
        run(llm, prompts[0] | {"multi_modal_data": {"image": picture(5, 5)}})


def test_text_at_an_items_edge_is_tokenized_with_the_prompts(llm, monkeypatch):
    tokenizer, process = llm.get_tokenizer(), Rows.process

    def with_text_after(self, item, tokenizer):
        ids, pieces = process(self, item, tokenizer)
        return Processed(ids + tokenizer.encode("<asr"), pieces)

    monkeypatch.setattr(Rows, "process", with_text_after)
    data = {"image": picture(1, 1)}
    (output,) = run(llm, {"prompt": "a<|audio_pad|>_text>", "multi_modal_data": data})
    expected = tokenizer.encode("a<asr<|audio_pad|><|audio_start|><asr_text>")
    assert output.prompt_token_ids == expected
    (output,) = run(llm, {"prompt_token_ids": expected, "multi_modal_data": data})
    assert output.prompt_token_ids == expected


def test_a_videos_frames_have_coordinates_and_go_with_an_image(llm):
    frames = np.full((15, 16, 16, 3), 100, np.uint8)
    data = {"video": video_file(frames), "image": picture(1, 1)}
    (output,) = run(llm, {"prompt_token_ids": [7, VIDEO, FEATURE, 7], "multi_modal_data": data})
    assert output.prompt_token_ids[:7] == [7, VIDEO, VIDEO, BREAK, VIDEO, VIDEO, BREAK]
    ((_, spans, features, coordinates),) = Toy.steps
    assert [span.modality for span in spans] == ["video", "video", "image"]
    assert [features[i] for i in (1, 2, 4, 5)] == pytest.approx([0, 100, 10, 100], abs=2)
    assert coordinates[:7] == [[0, 0], [1, 1], [1, 5], [6, 6], [7, 7], [7, 11], [12, 12]]
    assert coordinates[7:] == [[i, i] for i in range(13, 20)]


def test_a_placeholder_with_no_item_is_a_plain_token(llm):
    assert run(llm, {"prompt_token_ids": [FEATURE, VIDEO]})[0].prompt_token_ids == [FEATURE, VIDEO]


def test_a_bad_item_among_many_prompts_is_named(llm):
    images = [*[picture(2, 2)] * 30, b"no image"]
    prompts = [{"prompt_token_ids": [FEATURE], "multi_modal_data": {"image": x}} for x in images]
    with pytest.raises(VLLMValidationError, match=r"Prompt 30 .* Image 0 .* damaged"):
        run(llm, prompts)


def test_the_checkpoints_own_processor(tmp_path):
    with started(BackedModel, tmp_path) as llm:
        SpeechOracle(qwen3_asr()).check(llm, qwen_prompts()[:2])
        assert llm.llm_engine.preparer.media.processors["audio"].largest_piece(99).tokens == 13
