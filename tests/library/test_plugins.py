"""A third party's package extends the engine with nothing but `vllm.api`."""

import sys

import pytest

from support.checkpoints import copy_checkpoint, edit_json
from support.engines import complete, greedy, start
from support.plugins import site
from vllm import ModelRegistry
from vllm.cli.plugins import listing
from vllm.exceptions import PluginError

MODELS = "vllm.plugins.v1.models"
# Whatever its weights, this model can say only the token in its config.
PARROT = """
    import torch
    from vllm.api import Attention, CausalLM, Embedding, Linear, LMHead, ModelRegistry

    class Parrot(CausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.says = getattr(config, "says", 7)
            self.embed = Embedding(config.vocab_size, 16)
            self.qkv = Linear(16, 48)
            self.attend = Attention(1, 1, 16)
            self.lm_head = LMHead(self.embed, tied=True)

        def forward(self, batch):
            return self.attend(self.qkv(self.embed(batch.token_ids)), batch)

        def logits(self, hidden):
            return super().logits(hidden).index_fill(1, torch.tensor([self.says]), 99)

    def register():
        ModelRegistry.register_model("Parrot", Parrot)
"""


@pytest.fixture
def install(tmp_path_factory):
    with site(tmp_path_factory.mktemp("site")) as install:
        yield install


@pytest.fixture
def parrot(tmp_path):
    """A checkpoint of a model type that Transformers has never heard of."""
    copy_checkpoint(tmp_path)
    edit_json(tmp_path / "config.json", architectures=["Parrot"], model_type="parrot", says=9)
    return tmp_path


def says(model=None, **arguments):
    with start(model, **{"load_format": "dummy", **arguments}) as llm:
        return set(complete(llm, "a", greedy(3)).token_ids)


def test_a_model_from_an_entry_point_is_imported_only_when_asked_for(install, parrot):
    install("aviary", PARROT, {MODELS: "Parrot = aviary:Parrot"})
    assert "Parrot" in ModelRegistry.get_supported_archs()
    assert says() != {7} and "aviary" not in sys.modules
    assert says(parrot) == {9}


def test_register_model_takes_a_string_or_a_class_and_overwrites(install, parrot):
    install("aviary", PARROT, {})
    ModelRegistry.register_model("Parrot", "aviary:Parrot")
    assert "aviary" not in sys.modules
    assert says(parrot) == {9}
    ModelRegistry.register_model("LlamaForCausalLM", sys.modules["aviary"].Parrot)
    assert says() == {7}
    ModelRegistry.register_model("Parrot", dict)
    with pytest.raises(PluginError, match=r"subclass of vllm\.api\.CausalLM"):
        says(parrot)
    with pytest.raises(ValueError, match="module:Class"):
        ModelRegistry.register_model("Parrot", "aviary.Parrot")


def test_two_claims_to_a_name_clash_unless_one_overrides(install):
    install("aviary", PARROT, {MODELS: "LlamaForCausalLM = aviary:Parrot"})
    with pytest.raises(PluginError, match=r"claimed by aviary and vllm-models.*override"):
        says()
    install("zoo", "", {f"{MODELS}.override": "LlamaForCausalLM = aviary:Parrot"})
    assert says() == {7}


def test_a_broken_plugin_fails_only_whoever_asks_for_it(install, parrot, caplog):
    groups = {f"vllm.plugins.v1.{kind}": "Parrot = wreck:X" for kind in ("platforms", "hooks")}
    install("wreck", "raise OSError('no driver')", {MODELS: "Parrot = wreck:X", **groups})
    assert says(device="auto") and "no driver" in caplog.text
    with pytest.raises(PluginError, match=r"'Parrot' \(wreck\).*no driver"):
        says(parrot)
    assert listing().count("broken: OSError: no driver") == 3


def test_an_extra_that_is_not_installed_is_named_and_is_not_broken(install, parrot):
    needs = "Provides-Extra: wild-birds\nRequires-Dist: feathers>=1; extra == 'wild-birds'\n"
    source = f"    import feathers{PARROT}"
    install("aviary", source, {MODELS: "Parrot = aviary:Parrot [wild-birds]"}, needs)
    reason = "it needs the extra 'wild-birds' of aviary, which isn't installed"
    assert f"unavailable: {reason}" in listing() and "broken" not in listing()
    with pytest.raises(PluginError, match=f"'Parrot' can't be used: {reason}"):
        says(parrot)
    install("feathers", "", {})
    assert reason not in listing()
    assert says(parrot) == {9}


@pytest.mark.parametrize(
    ("allowed", "loads"), [(None, True), ("other, birds", True), ("other", False), ("", False)]
)
def test_general_plugins_follow_the_allow_list(install, parrot, monkeypatch, allowed, loads):
    if allowed is not None:
        monkeypatch.setenv("VLLM_PLUGINS", allowed)
    install("aviary", PARROT, {"vllm.general_plugins": "birds = aviary:register"})
    if loads:
        assert says(parrot) == {9}
    else:
        with pytest.raises(PluginError, match="'Parrot' is not supported"):
            says(parrot)
    assert ("off: not in VLLM_PLUGINS" in listing()) != loads


@pytest.mark.parametrize(
    ("group", "cause"),
    [("vllm.general_plugins", "ZeroDivisionError"), ("vllm.platform_plugins", "not supported")],
)
def test_an_unusable_upstream_plugin_is_fatal_only_if_named(
    install, monkeypatch, caplog, group, cause
):
    monkeypatch.setenv("VLLM_PLUGINS", "wreck")
    install("wreck", "def register(): 1 / 0", {group: "wreck = wreck:register"})
    with pytest.raises(PluginError, match=cause):
        says()
    monkeypatch.delenv("VLLM_PLUGINS")
    assert says() and cause in caplog.text


def test_a_logits_processor_plugin_is_never_passed_over(install, monkeypatch):
    install("marker", "class Mark: pass", {"vllm.logits_processors": "mark = marker:Mark"})
    with pytest.raises(PluginError, match=r"'mark'.*vllm\.logits_processors"):
        says()
    monkeypatch.setenv("VLLM_PLUGINS", "")
    assert says()


def test_a_platform_with_one_kernel_runs_every_model(install, reference):
    source = """
        import torch
        from vllm.api import NormOp, Platform, hookimpl

        class Abacus(Platform):
            priority = 1000
            device = torch.device("cpu")

            def cache_budget(self, config, run_largest_step):
                run_largest_step()
                return 2**22

        class Beads(NormOp):
            calls = 0

            def __call__(self, *args, **kwargs):
                Beads.calls += 1
                return super().__call__(*args, **kwargs)

        class Wires(NormOp):
            priority = 1

            def refusal(self):
                return "too narrow"

        @hookimpl
        def vllm_kernels(platform):
            return [Beads, Wires] if isinstance(platform, Abacus) else []
    """
    groups = {"platforms": "abacus = abacus:Abacus", "hooks": "abacus = abacus"}
    install("abacus", source, {f"vllm.plugins.v1.{kind}": x for kind, x in groups.items()})
    with start(device="auto") as llm:
        reference.check(llm.generate("hello", greedy(logprobs=1), use_tqdm=False)[0])
        assert "NormOp: Beads (not Wires: too narrow)" in llm.llm_engine.info.kernels
    assert sys.modules["abacus"].Beads.calls


def test_a_grammar_backend(install):
    source = """
        from vllm.api import GrammarBackend

        class Repeat:
            def __init__(self, allowed):
                self.allowed = allowed

            def fill_mask(self, mask):
                mask[:] = self.allowed

            def advance(self, token):
                pass

        class OneLetter(GrammarBackend):
            tried_apart = False

            def compile(self, grammar):
                token = self.vocabulary.pieces.index(grammar.text.encode())
                return lambda: Repeat(self.vocabulary.mask([token]))
    """
    install("letters", source, {"vllm.plugins.v1.grammar_backends": "one = letters:OneLetter"})
    with start(structured_outputs_config={"backend": "one"}) as llm:
        assert complete(llm, "a", greedy(3, structured_outputs={"regex": "z"})).text == "zzz"
        with pytest.raises(ValueError, match="structured_outputs can't be used"):
            complete(llm, "a", greedy(structured_outputs={"regex": "no such token"}))
