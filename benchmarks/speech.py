"""Seconds for Whisper to transcribe 30 s clips, spectrograms included, against Transformers.

    python benchmarks/speech.py --model openai/whisper-base
    python benchmarks/speech.py --model benchmarks/shapes/whisper-large-v3 --load-format dummy \\
        --skip-tokenizer-init --requests 64

Both get the same device and type, and take turns on new clips, for which each writes the same
number of tokens. Transformers takes all clips as one batch. Other flags go to the engine.
"""

import statistics
import time

import numpy as np
import torch
import transformers

from vllm import LLM, EngineArgs, SamplingParams
from vllm.utils import FlexibleArgumentParser

RATE = 16000


def load_peer(args, config, device, dtype):
    kind = transformers.AutoModelForSpeechSeq2Seq
    if args.load_format != "dummy":
        return kind.from_pretrained(args.model, dtype=dtype).to(device)
    with torch.device(device):
        return kind.from_config(config, dtype=dtype).eval()


def main():
    parser = FlexibleArgumentParser(description=__doc__)
    for flag, default in ("requests", 1), ("output-len", 100), ("runs", 3):
        parser.add_argument(f"--{flag}", type=int, default=default, help=f"Default: {default}.")
    args = EngineArgs.add_cli_args(parser).parse_args()
    count, length = args.requests, args.output_len
    settings = vars(EngineArgs.from_cli_args(args))
    # The cache then has no more slots than it needs, and leaves memory for Transformers.
    with LLM(**settings | {"max_num_seqs": args.max_num_seqs or count}) as llm:
        device, dtype = llm.llm_engine.vllm_config.device_config.platform, llm.model_config.dtype
        config = transformers.AutoConfig.from_pretrained(args.model)
        peer, seconds = load_peer(args, config, device, dtype), config.max_source_positions // 50
        extractor = transformers.WhisperFeatureExtractor(config.num_mel_bins, chunk_length=seconds)
        # The start, English, "transcribe" and "no timestamps".
        start, no_timestamps = config.decoder_start_token_id, config.vocab_size - 50 * seconds - 2
        header = [start, start + 1, no_timestamps - 4, no_timestamps]

        def ours(clips):
            prompts = [
                {"prompt_token_ids": header, "multi_modal_data": {"audio": x}} for x in clips
            ]
            params = SamplingParams(temperature=0, max_tokens=length, ignore_eos=True)
            outputs = llm.generate(prompts, params, use_tqdm=False)
            return sum(len(each.outputs[0].token_ids) for each in outputs)

        def theirs(clips):
            """By the plain loop, to which Whisper's own `generate` only adds work."""
            made = extractor(clips, sampling_rate=RATE, return_tensors="pt", device=device)
            ids = transformers.GenerationMixin.generate(
                peer,
                made.input_features.to(device, dtype),
                decoder_input_ids=torch.tensor([header] * count, device=device),
                do_sample=False,
                min_new_tokens=length,
                max_new_tokens=length,
            )
            return sum(len(row) - len(header) for row in ids.tolist())

        rng, times = np.random.default_rng(0), {"vllm": [], "transformers": []}
        for _ in range(1 + args.runs):  # The first warms each up.
            clips = list(0.1 * rng.standard_normal((count, seconds * RATE), np.float32))
            for name, transcribe in zip(times, (ours, theirs), strict=True):
                began = time.perf_counter()
                assert transcribe(clips) == count * length
                times[name].append(time.perf_counter() - began)
    medians = {name: statistics.median(each[1:]) for name, each in times.items()}
    for name, median in medians.items():
        print(f"{name}: {median:.2f} s in {dtype}, the median of {args.runs} runs")
    print(f"{medians['transformers'] / medians['vllm']:.2f} times as fast")


if __name__ == "__main__":
    main()
