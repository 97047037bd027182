"""Each suite fails on a plugin with a planted fault. Elsewhere, each passes without one."""

import copy
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from support import faulty_models
from support.checkpoints import checkpoint, random_prompts
from support.oracle import oracle
from support.quantized import SAVED, expected
from vllm import testing
from vllm.api import (
    AttentionBackend,
    AttentionStyle,
    LocalExecutor,
    MaskOp,
    NormOp,
    Platform,
    Retention,
    SampleOp,
    SelectiveScan,
    StepShape,
)
from vllm.plugins import kinds
from vllm_models import baichuan_m1
from vllm_models.llama import Mistral
from vllm_quant import awq


class Plain(Platform):
    device = torch.device("cpu")

    def cache_budget(self, config, run_largest_step):
        return config.kv_cache_memory_bytes or 2**22


@pytest.fixture
def plant(monkeypatch):
    def register(registry, name, plugin):
        monkeypatch.setitem(registry._claims, name, [])
        registry.register(name, plugin)

    register(kinds.PLATFORMS, "plain", Plain)
    return register


def case_of(family):
    folder, prompts = checkpoint(family), random_prompts(40, 9, 7, 5, 1)
    return testing.ModelCase(folder, oracle(folder), prompts, 4, arguments={"device": "plain"})


def test_a_model_whose_window_is_a_token_too_long(plant):
    class Faulty(Mistral):
        def style(self, index):
            return AttentionStyle(window=self.config.sliding_window + 1)

    plant(kinds.MODELS, "MistralForCausalLM", Faulty)
    case = case_of("mistral")
    with case.start() as llm, pytest.raises(AssertionError):
        testing.ModelSuite().test_alone(case, llm)


@pytest.mark.parametrize(
    ("model", "test"),
    [
        pytest.param(faulty_models.ScalesByItsShard, "on_two_ranks", marks=pytest.mark.thorough),
        pytest.param(
            faulty_models.FeedsAShardToAWholeLayer, "on_two_ranks", marks=pytest.mark.thorough
        ),
        (faulty_models.FoldsAScaleIntoWeights, "with_lora"),
        (faulty_models.FoldsAScaleIntoWeights, "quantized"),
    ],
)
def test_a_model_that_is_wrong_only_with_one_feature(plant, tmp_path, caplog, model, test):
    plant(kinds.MODELS, "LlamaForCausalLM", model)
    case, suite = replace(case_of("llama"), arguments={"device": "cpu"}), testing.ModelSuite()
    with case.start() as llm:
        suite.test_alone(case, llm)
        arguments = {"on_two_ranks": [llm, caplog], "with_lora": [tmp_path], "quantized": []}[test]
        with pytest.raises(AssertionError):
            getattr(suite, f"test_{test}")(case, *arguments)


class NoEpsilon(NormOp):
    def __call__(self, *arguments):
        return NormOp(self.size, 0, self.centered, self.dtype)(*arguments)


class LastOfATie(SampleOp):
    def __call__(self, logits, temperature, *others):
        last = self.vocab_size - 1 - super().__call__(logits.flip(1), temperature, *others)
        return last.where(temperature == 0, super().__call__(logits, temperature, *others))


class MasksACopy(MaskOp):
    def __call__(self, logits, *others):
        super().__call__(logits.clone(), *others)


class RefusesAll(NormOp):
    def refusal(self):
        return "it never runs"


@pytest.mark.parametrize("kernel", [NoEpsilon, LastOfATie, MasksACopy, RefusesAll])
def test_a_kernel(kernel):
    testing.OpSuite().test_results(Plain(), kernel.__base__)
    for test in testing.OpSuite().test_results, testing.OpSuite().test_is_offered:
        with pytest.raises(AssertionError):
            test(Plain(), kernel)


class SeesPastItsWindow(AttentionBackend):
    def attend(self, query, cache, plan):
        wider = AttentionBackend(replace(self.spec, retention=Retention(101)), None)
        return wider.attend(query, cache, plan)


class WeighsUnwrittenSlots(AttentionBackend):
    def attend(self, query, cache, plan):
        return super().attend(query, cache, plan) + 0 * cache[plan.table[0, 0]].sum()


class ListsAnOptionThatItLacks(AttentionBackend):
    options = ("soft_cap",)

    def attend(self, query, cache, plan):
        return AttentionBackend(replace(self.spec, soft_cap=0), None).attend(query, cache, plan)


@pytest.mark.parametrize(
    ("backend", "spec"),
    [
        (SeesPastItsWindow, "window"),
        (WeighsUnwrittenSlots, "plain"),
        (ListsAnOptionThatItLacks, ""),
    ],
)
def test_an_attention_backend(plant, backend, spec):
    plant(kinds.ATTENTION_BACKENDS, "faulty", backend)
    suite = type("Suite", (testing.AttentionSuite,), {"backend": "faulty"})()
    with pytest.raises(AssertionError):
        if spec:
            suite.test_steps(Plain(), spec, torch.float32)
        else:
            suite.test_options_in_padded_steps(Plain())


def test_a_format_whose_fields_are_read_in_the_wrong_order(plant, monkeypatch):
    def in_order(words):
        return awq.unpack_words(words, 4).view(len(words), -1).T.contiguous()

    monkeypatch.setattr(awq, "_by_output", in_order)
    case = testing.QuantizedCase(SAVED / "awq", *expected("awq"), arguments={"device": "plain"})
    with pytest.raises(AssertionError):
        testing.QuantizationSuite().test_logits(case)


def test_a_platform(plant, tmp_path):
    class Faulty(Plain):
        def upload(self, array, out=None):  # It shares the caller's memory.
            return torch.from_numpy(array) if out is None else super().upload(array, out)

        def cache_budget(self, config, run_largest_step):
            return 2**22

    class StaleReplays(Plain):
        def graph_shapes(self):
            return [StepShape(2, decode_only=True)]

        def capture(self, step):
            result = step()
            return lambda: result

    suite = type("Suite", (testing.PlatformSuite,), {"device": "stale"})()
    for test in suite.test_copies, suite.test_the_cache_budget:
        with pytest.raises(AssertionError):
            test(Faulty())
    plant(kinds.PLATFORMS, "stale", StaleReplays)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(AssertionError):
        patch.setattr(AttentionBackend, "capturable", True)
        suite.test_a_model({}, tmp_path)


@pytest.mark.parametrize("claims", [{}, {"capturable": True}], ids=["silent", "wrong"])
def test_a_recurrent_layer_in_plain_pytorch(monkeypatch, claims):
    """It reads the host's copy of the spans, so it is right only if it isn't replayed."""

    def bind(self, context, name):
        context = copy.copy(context)
        context.ops = SimpleNamespace(bind=lambda op: op)  # The engine never hears of its op.
        base.bind(self, context, name)

    base = baichuan_m1.PairConvolution
    members = {"bind": bind, "forward": lambda *given: base.forward(*given), **claims}
    assert base.capturable and SelectiveScan.capturable
    monkeypatch.setattr(baichuan_m1, "PairConvolution", type("Plain", (base,), members))
    folder = checkpoint("baichuan-m1")
    case = testing.ModelCase(folder, oracle(folder), new_tokens=3, arguments={"device": "cpu"})
    with case.start() as llm, pytest.raises(AssertionError) if claims else nullcontext():
        testing.ModelSuite().test_replayed(case, llm, monkeypatch)


class DropsMasks(LocalExecutor):
    def sample(self, masks):
        return super().sample(None)


class DropsLaterBlocks(LocalExecutor):
    def forward(self, plan):
        blocks = [[x for x in group if x[1] == 0] for group in plan.new_blocks]
        super().forward(replace(plan, new_blocks=blocks))


@pytest.mark.parametrize(
    ("executor", "test"),
    [(DropsMasks, "test_masks"), (DropsLaterBlocks, "test_requests_that_take_over_rows")],
)
def test_an_executor(plant, executor, test):
    plant(kinds.EXECUTORS, "faulty", executor)
    case = case_of("llama")
    failure = pytest.raises((AssertionError, ValueError))  # The engine also checks masked tokens.
    with case.start(distributed_executor_backend="faulty") as llm, failure:
        getattr(testing.ExecutorSuite(), test)(case, llm)
