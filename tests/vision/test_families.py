"""Families against Transformers' whole processors and its models."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.checkpoints import copy_checkpoint, edit_json, edit_tensors
from support.engines import greedy
from support.mistral_files import save_mistral
from support.ranks import in_threads
from support.vision import IMAGE, ask_about, data_url
from support.vision_families import WITH_PROCESSORS, case_of
from vllm.api import CheckpointError
from vllm.testing import ImagePrompt, VisionSuite, random_image

pytestmark = pytest.mark.thorough


class TestFamily(VisionSuite):
    @pytest.fixture(scope="class", params=WITH_PROCESSORS)
    @classmethod
    def case(cls, request):
        return case_of(request.param)

    def test_on_two_ranks(self, case, llm, caplog, monkeypatch):
        in_threads(monkeypatch)
        super().test_on_two_ranks(case, llm, caplog)

    def test_a_chat(self, case, llm):
        image = random_image(60, 20)
        (output,) = llm.chat(ask_about(data_url(image)), greedy(2, logprobs=1))
        expected = case.oracle.show(output.prompt, [image], add_special_tokens=False)
        assert output.prompt_token_ids == expected
        case.oracle.check(output)

    def test_any_size_gets_transformers_tokens(self, case, llm):
        @settings(max_examples=12, derandomize=True, database=None, deadline=None)
        @given(st.integers(14, 700), st.integers(14, 700))
        def check(width, height):
            request = case.request(prompt := ImagePrompt("{}", [random_image(width, height)]))
            (output,) = llm.generate(request, greedy(1), use_tqdm=False)
            assert output.prompt_token_ids == case.oracle.show(request["prompt"], prompt.images)

        check()


@pytest.mark.parametrize("family", ["qwen3.5-vision", "gemma3-vision"])
@pytest.mark.parametrize(
    "arguments",
    [
        {"pipeline_parallel_size": 2},
        {"attention_backend": "reference"},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
    ],
    ids=["pipeline", "reference", "drafts"],
)
def test_with_other_features(family, arguments, monkeypatch):
    in_threads(monkeypatch)
    case = case_of(family, new_tokens=20)
    with case.start(max_num_batched_tokens=40, **arguments) as llm:
        case.check(llm, case.prompts)


def test_text_keeps_its_graphs_beside_and_after_images(monkeypatch):
    case, eager = case_of("qwen3-vl", new_tokens=12), []
    with case.start() as llm:
        case.check(llm, case.prompts)  # Graphs are captured when they are first needed.
        from vllm_models.qwen3_vl import Qwen3VL

        forward = Qwen3VL.forward
        monkeypatch.setattr(Qwen3VL, "forward", lambda *x: eager.append(1) or forward(*x))
        llm.reset_prefix_cache()
        case.check(llm, case.prompts)
    assert len(eager) == 1  # The step with the prompts.


def test_deepstack_must_be_in_a_pipelines_first_stage(monkeypatch):
    in_threads(monkeypatch)
    with pytest.raises(ValueError, match=r"pipeline_parallel_size .* first stage has layer"):
        case_of("qwen3-vl").start(pipeline_parallel_size=2)


def test_experts_may_be_stacked_either_way(tmp_path):
    with edit_tensors(folder := copy_checkpoint(tmp_path, "qwen3-vl-moe")) as tensors:
        tensors |= {k: x.mT.contiguous() for k, x in tensors.items() if ".experts." in k}
    case = replace(case_of("qwen3-vl-moe"), model=folder)
    with case.start() as llm:
        case.check(llm, case.prompts[1:2])


def test_an_unexpected_tensor_of_a_tower_is_an_error_unless_the_tower_is_dropped(tmp_path):
    with edit_tensors(folder := copy_checkpoint(tmp_path, "qwen3.5-vision")) as tensors:
        tensors["model.visual.extra.weight"] = torch.ones(1)
    case = replace(case_of("qwen3.5-vision"), model=folder)
    with pytest.raises(CheckpointError, match=r"unexpected model\.visual\.extra"):
        case.start()
    edit_json(Path(folder, "config.json"), language_model_only=True)
    with case.start() as llm:
        case.check(llm, case.prompts[2:3])


@pytest.mark.parametrize(
    ("family", "options", "size"),
    [
        ("gemma3-vision", {"do_pan_and_scan": True}, (800, 260)),
        ("gemma4-vision", {"max_soft_tokens": 140}, (50, 30)),
        ("qwen3-vl", {"size": {"shortest_edge": 256, "longest_edge": 9000}}, (200, 130)),
        ("mistral3-vision", {"size": {"longest_edge": 90}}, (200, 130)),
    ],
)
def test_options(family, options, size):
    case, prompt = case_of(family), ImagePrompt("see\n{}", [random_image(*size)])
    with case.start(mm_processor_kwargs=options) as llm:
        (output,) = case.check(llm, [prompt], **options)
    usual = case.oracle.show(case.request(prompt)["prompt"], prompt.images)
    assert output.prompt_token_ids.count(IMAGE) > usual.count(IMAGE)


def test_mistrals_own_files(tmp_path):
    case, folder = case_of("mistral3-vision"), tmp_path / "model"
    text, vision = (
        WITH_PROCESSORS["mistral3-vision"][1][f"{x}_config"] for x in ("text", "vision")
    )
    tower = {key: value for key, value in vision.items() if key != "hidden_act"}
    tower |= {"mm_projector_id": "patch_merge", "add_pre_mm_projector_layer_norm": True}
    tower |= {"spatial_merge_size": 2, "adapter_bias": False, "image_token_id": IMAGE}
    params = {"dim": 64, "n_layers": 2, "hidden_dim": 160, "vocab_size": text["vocab_size"]}
    params |= {"n_heads": 4, "n_kv_heads": 2, "head_dim": 64, "norm_eps": 1e-6, "rope_theta": 1e4}
    save_mistral(folder, case.oracle.model.state_dict(), params | {"vision_encoder": tower})
    with replace(case, model=folder).start(tokenizer=case.model) as llm:
        case.check(llm, case.prompts[:2])


def test_qwen3_5_drafts_with_its_own_layer_after_an_image(tmp_path):
    with edit_tensors(folder := copy_checkpoint(tmp_path, "qwen3.5-vision")) as tensors:
        layer = {k: x for k, x in tensors.items() if "language_model.layers.1." in k}
        tensors |= {f"mtp.layers.0.{k.partition('.1.')[2]}": x.clone() for k, x in layer.items()}
        for norm in "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden":
            tensors[f"mtp.{norm}.weight"] = torch.zeros(64)
        tensors["mtp.fc.weight"] = torch.eye(64).repeat(1, 2)
    case = replace(case_of("qwen3.5-vision", new_tokens=12), model=folder)
    with case.start(speculative_config={"method": "mtp", "num_speculative_tokens": 2}) as llm:
        case.check(llm, case.prompts)
