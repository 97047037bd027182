"""The largest steps that the scheduler allows, with each setting that takes memory, on a GPU.

    python benchmarks/largest_batch.py --model benchmarks/shapes/llama-3-8b --load-format dummy

It fails if a request does. Other flags go to the engine.
"""

import random
from dataclasses import replace

import torch

from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.utils import FlexibleArgumentParser

LONG = 4  # Of the requests. Their prompts fill what the others leave of a step.


def main():
    args = EngineArgs.add_cli_args(FlexibleArgumentParser(description=__doc__)).parse_args()
    settings = replace(EngineArgs.from_cli_args(args), skip_tokenizer_init=True)
    with LLMEngine.from_engine_args(settings) as engine:
        model, limits = engine.model_config, engine.vllm_config.scheduler_config
        params = SamplingParams(
            max_tokens=16,
            ignore_eos=True,
            top_k=50,
            top_p=0.9,
            min_p=0.01,
            presence_penalty=0.1,
            frequency_penalty=0.1,
            repetition_penalty=1.1,
            logit_bias={1: 1.0},
            logprobs=20,
            prompt_logprobs=20,
        )
        longest = min(model.max_model_len - params.max_tokens, limits.max_num_batched_tokens)
        for index, length in enumerate([4] * (limits.max_num_seqs - LONG) + [longest] * LONG):
            engine.add_request(
                str(index), random.choices(range(model.vocab_size), k=length), params
            )
        running = 0
        while engine.has_unfinished_requests():
            for output in engine.step():
                if output.error:
                    raise output.error
            running = max(running, engine.stats().num_running)
        print(f"{running:,} requests ran at once, in steps of {limits.max_num_batched_tokens:,}.")
        if torch.cuda.is_available():
            peak, whole = torch.cuda.max_memory_reserved(), torch.cuda.mem_get_info()[1]
            print(f"PyTorch held at most {peak / 2**30:.1f} GiB, of {whole / 2**30:.1f}.")


if __name__ == "__main__":
    main()
