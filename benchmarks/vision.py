"""Seconds to answer about pictures, their processing included, against Transformers.

    python benchmarks/vision.py --model HuggingFaceTB/SmolVLM-256M-Instruct

Both get the same device and type, and take turns on new pictures. Other flags go to the engine.
"""

import statistics
import time

import numpy as np
import transformers
from PIL import Image

from vllm import LLM, EngineArgs, SamplingParams
from vllm.utils import FlexibleArgumentParser

QUESTION = [
    {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}
]


def main():
    parser = FlexibleArgumentParser(description=__doc__)
    for flag, default in ("requests", 1), ("output-len", 64), ("runs", 3):
        parser.add_argument(f"--{flag}", type=int, default=default, help=f"Default: {default}.")
    args = EngineArgs.add_cli_args(parser).parse_args()
    with LLM(**vars(EngineArgs.from_cli_args(args))) as llm:
        config, count, length = llm.llm_engine.vllm_config, args.requests, args.output_len
        device, dtype = config.device_config.platform, llm.model_config.dtype
        peer = transformers.AutoModelForImageTextToText.from_pretrained(args.model, dtype=dtype)
        processor, peer = transformers.AutoProcessor.from_pretrained(args.model), peer.to(device)
        text = processor.apply_chat_template(QUESTION, add_generation_prompt=True)

        def ours(images):
            prompts = [{"prompt": text, "multi_modal_data": {"image": each}} for each in images]
            params = SamplingParams(temperature=0, max_tokens=length, ignore_eos=True)
            llm.generate(prompts, params, use_tqdm=False)

        def theirs(images):
            options = config.media_config.mm_processor_kwargs | {"return_tensors": "pt"}
            inputs = processor(text=[text] * count, images=[[each] for each in images], **options)
            lengths = {"min_new_tokens": length, "max_new_tokens": length}
            peer.generate(**inputs.to(device, dtype), do_sample=False, **lengths).tolist()

        rng, seconds = np.random.default_rng(0), {"vllm": [], "transformers": []}
        for _ in range(args.runs):
            noise = rng.integers(0, 256, (count, 6, 8, 3), np.uint8)
            images = [Image.fromarray(each).resize((640, 480)) for each in noise]
            for name, answer in zip(seconds, (ours, theirs), strict=True):
                start = time.perf_counter()
                answer(images)
                seconds[name].append(time.perf_counter() - start)
    for name, times in seconds.items():
        print(
            f"{name}: {statistics.median(times):.2f} s in {dtype}, the median of {args.runs} runs"
        )


if __name__ == "__main__":
    main()
