"""Layers are sharded as they declare, or else stay whole, and the log says so."""

import logging
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support.checkpoints import FAMILIES, checkpoint, random_prompts
from support.engines import greedy, start
from support.oracle import oracle
from vllm import EngineArgs
from vllm.api import (
    Attention,
    ColumnParallelLinear,
    Convolution,
    DecoderLM,
    Linear,
    LMHead,
    Part,
    Rope,
    RowParallelLinear,
)
from vllm.exceptions import VLLMValidationError
from vllm.layers.model import construct_model
from vllm.parallel.tensor import TensorPlan, pattern
from vllm.plugins.kinds import MODELS

pytestmark = pytest.mark.usefixtures("threads")

SIZE, INNER = 64, 160
APART = {"gate_proj": INNER, "up_proj": INNER}
MLP = {"model.layers.*.mlp.gate_up_proj", "model.layers.*.mlp.down_proj"}


class ChunkedMLP(nn.Module):
    def __init__(self, gate_up, down=RowParallelLinear, between=lambda x: x):
        super().__init__()
        self.gate_up_proj, self.down_proj, self.between = gate_up, down(INNER, SIZE), between

    def forward(self, x, batch):
        gate, up = self.gate_up_proj(x).chunk(2, dim=-1)
        return self.down_proj(self.between(F.silu(gate) * up))


class UndeclaredAttention(nn.Module):
    def __init__(self, config):
        super().__init__()
        dim = config.head_dim
        self.qkv_proj = Linear(SIZE, {"q_proj": 4 * dim, "k_proj": 2 * dim, "v_proj": 2 * dim})
        self.attn = Attention(4, 2, dim, rope=Rope(config, dim))
        self.o_proj = Linear(4 * dim, SIZE)

    def forward(self, x, batch):
        return self.attn(self.qkv_proj(x), batch)


@pytest.fixture
def plant(monkeypatch):
    def register(make_mlp, make_attention=None):
        class Planted(DecoderLM):
            def make_mlp(self, index):
                return make_mlp()

            def make_attention(self, index):
                if make_attention:
                    return make_attention(self.config)
                return super().make_attention(index)

        monkeypatch.setitem(MODELS._claims, "LlamaForCausalLM", [])
        MODELS.register("LlamaForCausalLM", Planted)

    return register


def left_whole(family="llama"):
    """And the reasons for which any layer lost its declaration."""
    arguments = {"device": "cpu", "tensor_parallel_size": 2, "max_model_len": 64}
    config = EngineArgs(checkpoint(family), **arguments).create_engine_config()
    plan = TensorPlan(construct_model(config, torch.device("cpu")), config)
    reasons = plan.check()
    return set(map(pattern, plan.left_whole())), reasons


def warnings_of_a_right_run(caplog):
    def run(ranks):
        with caplog.at_level(logging.INFO, "vllm"), start(tensor_parallel_size=ranks) as llm:
            [output] = llm.generate(random_prompts(20), greedy(3, logprobs=2), use_tqdm=False)
        oracle(checkpoint()).check(output)
        return output.outputs[0]

    one, two = run(1), run(2)
    assert two.token_ids == one.token_ids
    assert two.cumulative_logprob == pytest.approx(one.cumulative_logprob, abs=1e-4)
    ours = (each for each in caplog.records if "whole" in each.message or "sharded" in each.message)
    return " ".join(each.message for each in ours if each.levelno == logging.WARNING)


def test_a_chunked_mlp_is_sharded(plant, caplog):
    plant(lambda: ChunkedMLP(ColumnParallelLinear(SIZE, APART)))
    assert left_whole() == (set(), [])
    assert not warnings_of_a_right_run(caplog)


def test_a_model_that_declares_nothing_is_right_and_says_what_is_whole(plant, caplog):
    plant(lambda: ChunkedMLP(Linear(SIZE, APART), Linear), UndeclaredAttention)
    warnings = warnings_of_a_right_run(caplog)
    # Two layers of [2 * INNER, SIZE] in float32 take 160 KiB.
    assert "model.layers.*.mlp.gate_up_proj (0.16 MiB)" in warnings
    assert "model.layers.*.mlp.down_proj (0.08 MiB)" in warnings
    assert "model.layers.*.self_attn.attn (its cache)" in warnings


def test_a_wrong_declaration_changes_no_result(plant, caplog):
    def every_feature(x):
        return x[:, range(INNER)]  # A rank has fewer.

    plant(lambda: ChunkedMLP(ColumnParallelLinear(SIZE, APART), between=every_feature))
    warnings = warnings_of_a_right_run(caplog)
    assert "can't be sharded as it declares" in warnings and "mlp.down_proj (0.08 MiB)" in warnings
    assert "self_attn" not in warnings


@pytest.mark.parametrize(
    ("chunks", "between", "sharded"),
    [
        (2, lambda x: x, True),
        (2, lambda x: torch.where(x > 0, x.erf(), x.expm1()), True),
        (2, lambda x: x.unflatten(1, (-1, 8)).softmax(-1).flatten(1), True),  # Cuts are at eights.
        (1, lambda x: x, False),  # One rank would have all gates, and every shape would fit.
        (2, lambda x: F.rms_norm(x, x.shape[1:]), False),
        (2, lambda x: x.softmax(-1), False),
        (2, lambda x: x.cumsum(-1), False),  # It is right on the first rank.
    ],
)
def test_the_check_goes_by_what_the_code_does(plant, chunks, between, sharded):
    plant(lambda: ChunkedMLP(ColumnParallelLinear(SIZE, 2 * INNER, chunks=chunks), between=between))
    whole, reasons = left_whole()
    assert (whole, bool(reasons)) == (set() if sharded else MLP, not sharded)


HEADS = [Part(5, 32)]  # Two ranks get two and three.


def by_heads(between, parts=HEADS):
    gate_up = ColumnParallelLinear(SIZE, APART, parts=2 * parts)
    return ChunkedMLP(gate_up, partial(RowParallelLinear, parts=parts), between)


def test_heads_of_any_kind_stay_whole_on_a_rank(plant, caplog):
    def there_and_back(x):
        heads = x.unflatten(1, (-1, 32)).roll(1, dims=2)
        return heads.roll(-1, dims=2).flatten(1)

    plant(lambda: by_heads(there_and_back))
    assert not warnings_of_a_right_run(caplog)
    plant(lambda: by_heads(there_and_back, parts=[]))
    assert left_whole()[0] == MLP


def test_a_convolution_is_sharded_by_heads(plant):
    class Convolving(nn.Module):
        def __init__(self, parts):
            super().__init__()
            self.up = ColumnParallelLinear(SIZE, INNER, parts=HEADS)
            self.conv = Convolution(INNER, 4, parallel=True, parts=parts)
            self.down = RowParallelLinear(INNER, SIZE, parts=HEADS)

        def forward(self, x, batch):
            return self.down(self.conv(self.up(x), batch))

    plant(lambda: Convolving(HEADS))
    assert left_whole() == (set(), [])
    plant(lambda: Convolving([]))
    whole, reasons = left_whole()
    assert whole == {"model.layers.*.mlp.up", "model.layers.*.mlp.down"}
    assert "mlp.conv would get wrong features" in reasons[0]


def test_heads_that_cannot_work_are_refused(plant):
    plant(lambda: by_heads(torch.clone, [Part(1, INNER)]))
    with pytest.raises(VLLMValidationError, match=r"must be 1 here.* a layer of 1 heads"):
        left_whole()
    with pytest.raises(ValueError, match="160 features in all, and the layer has 64"):
        RowParallelLinear(SIZE, SIZE, parts=HEADS)


def test_half_a_declaration_is_none(plant):
    plant(lambda: ChunkedMLP(ColumnParallelLinear(SIZE, APART), Linear))
    assert left_whole()[0] == MLP
    plant(lambda: ChunkedMLP(Linear(SIZE, APART)))
    assert left_whole()[0] == MLP


def test_a_head_with_a_forward_of_its_own_stays_whole(monkeypatch, caplog):
    class OwnHead(LMHead):
        def forward(self, x):
            return self.op(x, self.weights)

    class Planted(DecoderLM):
        def __init__(self, config):
            super().__init__(config)
            self.lm_head = OwnHead(self.model.embed_tokens, config.tie_word_embeddings)

    monkeypatch.setitem(MODELS._claims, "LlamaForCausalLM", [])
    MODELS.register("LlamaForCausalLM", Planted)
    assert "model.embed_tokens" in warnings_of_a_right_run(caplog)


def test_a_model_that_reads_a_layers_weight_is_refused(plant):
    class Reading(ChunkedMLP):
        def forward(self, x, batch):
            return x @ self.down_proj.weights

    plant(lambda: Reading(Linear(SIZE, APART)))
    with pytest.raises(VLLMValidationError, match=r"must be 1 .* can't be followed"):
        left_whole()


ALWAYS_WHOLE = (
    r"kv_a_proj_with_mqa|q_a_proj|shared_expert_gate|embed_positions|wpe|project_(in|out)"
    r"|per_layer_\w*(gate|projection)|latent_proj"  # Narrow, and read whole by what follows.
    r"|lm_head"  # Of Baichuan, which normalizes it.
    r"|vision_(tower|model)|multi_modal_projector|connector|visual"  # Image encoders.
)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=[] if name in ("deepseek-v3", "jamba") else pytest.mark.thorough)
        for name in sorted(FAMILIES.keys() - {"olmoe", "cohere2"})
    ],
)
def test_our_families_declare_all_that_can_be_sharded(family):
    whole, reasons = left_whole(family)
    assert not reasons
    if family == "nemotron-h-latent":  # Its Mamba-2 has one group, which the norm spans.
        whole = [name for name in whole if not re.search("mixer.(in|out)_proj", name)]
    assert not [name for name in whole if not re.search(ALWAYS_WHOLE, name)]
