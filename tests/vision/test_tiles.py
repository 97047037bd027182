"""Images that become tiles with text between them, against Transformers' processor and model."""

import numpy as np
import pytest

from support.checkpoints import checkpoint, save_checkpoint
from support.engines import greedy, start
from support.vision import ask_about, data_url, picture
from support.vision_oracle import TiledOracle
from vllm.encoders.batching import Encoder
from vllm_models.idefics3 import TileProcessor

PROMPTS = [  # Four tiles, two side by side and two in a column, each with the whole.
    ("look <image> here", [picture(300, 280)]),
    ("<image><image>\nand", [picture(90, 30, 1), picture(5, 40, 2)]),
]


@pytest.fixture(scope="module")
def llm():
    settings = {"max_num_batched_tokens": 23, "block_size": 16, "max_model_len": 300}
    with start(checkpoint("smolvlm"), **settings) as llm:
        yield llm


@pytest.fixture(scope="module")
def oracle():
    return TiledOracle(checkpoint("smolvlm"))


def asking(text, images, **extras):
    return {"prompt": text, "multi_modal_data": {"image": images}, **extras}


def check(llm, oracle, prompts, tolerance=2e-4, **options):
    given = [asking(*prompt, mm_processor_kwargs=options) for prompt in prompts]
    outputs = llm.generate(given, greedy(8, logprobs=2), use_tqdm=False)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert output.prompt_token_ids == oracle.show(*prompt, **options)
        oracle.check(output, tolerance)
    return outputs


@pytest.mark.parametrize(
    "options", [{}, {"do_image_splitting": False}, {"size": {"longest_edge": 20}}], ids=str
)
def test_chunked_and_on_prefix_hits(llm, oracle, options):
    check(llm, oracle, PROMPTS, **options)
    assert all(output.num_cached_tokens for output in check(llm, oracle, PROMPTS[1:], **options))


def test_only_the_tiles_that_changed_are_encoded_again(llm, oracle, monkeypatch):
    image, encoded, run = picture(52, 52, 3), [], Encoder.run
    check(llm, oracle, [("<image>", [image])])
    monkeypatch.setattr(Encoder, "run", lambda self, x: encoded.append(len(x)) or run(self, x))
    image.paste((255, 0, 255), (40, 40, 46, 46))
    (output,) = check(llm, oracle, [("<image>", [image])])
    assert sum(encoded) == 2 and output.num_cached_tokens  # Its last tile, and the whole.


def test_a_prompt_that_transformers_expanded(llm, oracle):
    ids, data = oracle.show(*PROMPTS[1]), {"image": PROMPTS[1][1]}
    (output,) = llm.generate(
        {"prompt_token_ids": ids, "multi_modal_data": data}, greedy(logprobs=1)
    )
    assert output.prompt_token_ids == ids
    oracle.check(output)
    swapped = {"prompt_token_ids": ids, "multi_modal_data": {"image": data["image"][::-1]}}
    with pytest.raises(ValueError, match="placeholder"):  # As many tiles, in another layout.
        llm.generate(swapped)


@pytest.mark.parametrize("edge", [26, 37, 52, 79])
def test_any_size_gets_transformers_tiles(oracle, edge):
    settings = {"size": {"longest_edge": edge}, "max_image_size": {"longest_edge": 26}}
    ours, rng = TileProcessor(oracle.model.config, settings), np.random.default_rng(edge)
    for width, height in [(30, 30), *rng.integers(4, 200, (20, 2)).tolist()]:
        image, plain = picture(width, height), {"do_rescale": False, "do_normalize": False}
        (theirs,) = oracle.processor.image_processor([[image]], **settings, **plain)["pixel_values"]
        tiles = ours.expand(image, oracle.processor.tokenizer).tiles
        assert np.array_equal(np.stack(tiles).transpose(0, 3, 1, 2), theirs)


def test_a_chat(llm, oracle):
    (output,) = llm.chat(ask_about(data_url(image := picture(60, 20))), greedy(logprobs=1))
    assert output.prompt_token_ids == oracle.show(output.prompt, [image], add_special_tokens=False)
    oracle.check(output)


def test_the_architecture_of_smolvlm2(tmp_path):
    folder = save_checkpoint(tmp_path, "smolvlm", model_type="smolvlm")
    with start(folder) as llm:
        assert llm.model_config.architecture == "SmolVLMForConditionalGeneration"
        check(llm, TiledOracle(folder), PROMPTS[:1])


def test_refusals(llm, oracle):
    text, images = PROMPTS[0]
    ids = oracle.show(text, images)
    between_tiles = len(ids) - ids.index(oracle.model.config.image_token_id) - 9
    with pytest.raises(ValueError, match="cut through an image"):
        llm.generate(asking(text, images), greedy(truncate_prompt_tokens=between_tiles))
    with pytest.raises(ValueError, match="maximum context length is 300"):
        llm.generate(asking("<image>" * 9, images * 9))
    for size, cause in ({"longest_edge": 53}, "at most the 45 tokens"), ({"height": 9}, "size"):
        with pytest.raises(ValueError, match=cause):
            llm.generate(asking(text, images, mm_processor_kwargs={"size": size}))


@pytest.mark.slow
def test_smolvlms_published_weights():
    name, size = "HuggingFaceTB/SmolVLM-256M-Instruct", {"size": {"longest_edge": 1024}}
    form = "<|im_start|>User:{}What colours are here?<end_of_utterance>\nAssistant:".format
    prompts = [
        (form("<image>"), [picture(640, 480)]),
        (form("<image><image>"), [picture(900, 300, 1), picture(200, 700, 2)]),
    ]
    with start(name, max_model_len=2048) as llm:
        check(llm, TiledOracle(name), prompts, 2e-3, **size)
