"""Finding out what a constraint lets a model write."""

import numpy as np

from support.checkpoints import EOS, checkpoint
from support.engines import complete, encode, scripted
from vllm import EngineArgs, SamplingParams
from vllm.api import GrammarCompiler
from vllm.frontend import load_tokenizer
from vllm.frontend.constraints import SpecBuilder
from vllm.sampling_params import StructuredOutputsParams


def samples(llm, count=12, max_tokens=200, prompt="a", **constraint):
    """Finished texts. Closing marks are favoured, or a random model would never reach them."""
    bias = {token: 3 for mark in '"]},' for token in encode(llm, mark)} | {EOS: 3}
    params = SamplingParams(
        n=count, seed=0, max_tokens=max_tokens, logit_bias=bias, structured_outputs=constraint
    )
    (output,) = llm.generate([prompt], params, use_tqdm=False)
    assert output.error is None
    texts = [each.text for each in output.outputs if each.finish_reason == "stop"]
    assert len(texts) >= count / 2
    return texts


def accepts(llm, text, prompt="a", **constraint):
    """Whether a model that wants to write `text`, and then stop, may do so."""
    tokens = [*encode(llm, text), EOS]
    return (
        complete(llm, prompt, scripted(tokens, structured_outputs=constraint)).token_ids == tokens
    )


class Masks:
    """An engine's constraints with no model, for tests that try thousands of texts."""

    def __init__(self, model=None):
        config = EngineArgs(model=str(model or checkpoint()), device="cpu").create_engine_config()
        self._tokenizer = load_tokenizer(config.model_config)
        self._specs = SpecBuilder(config, self._tokenizer)
        self._compiler = GrammarCompiler(config, self._tokenizer)
        self._mask = np.zeros(-(-config.model_config.vocab_size // 32), np.int32)
        self.close = self._compiler.close

    def start(self, **constraint):
        spec = self._specs.build(StructuredOutputsParams(**constraint), [])
        return self._compiler.constraint(spec)

    def allowed(self, state):
        state.fill_mask(self._mask)
        return np.unpackbits(self._mask.view(np.uint8), bitorder="little").astype(bool)

    def accepts(self, text, **constraint):
        state = self.start(**constraint)
        try:
            for token in self._tokenizer.encode(text, add_special_tokens=False):
                if not self.allowed(state)[token]:
                    return False
                state.advance(token)
            return self.allowed(state)[self._tokenizer.eos_token_id]
        except ValueError:
            return False

    def wander(self, rng, favoured="", most_tokens=150, **constraint):
        """A text of random allowed tokens, or None if it didn't end. Raises what the masks do."""
        weights = np.ones(len(self._mask) * 32)
        weights[
            [EOS, *(self._tokenizer.encode(c, add_special_tokens=False)[0] for c in favoured)]
        ] = 40
        state, tokens = self.start(**constraint), []
        while len(tokens) < most_tokens:
            options = np.flatnonzero(self.allowed(state))
            (token,) = rng.choices(options.tolist(), weights[options].tolist())
            if token == EOS:
                return self._tokenizer.decode(tokens)
            state.advance(token)
            tokens.append(token)
        return None
