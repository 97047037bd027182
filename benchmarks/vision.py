"""Seconds to answer about pictures, their processing included, against Transformers.

    python benchmarks/vision.py --model HuggingFaceTB/SmolVLM-256M-Instruct
    python benchmarks/vision.py --model benchmarks/shapes/qwen3-vl-2b --load-format dummy \\
        --requests 64

Both get the same device and type, and take turns on new pictures, after a first turn that isn't
timed. Transformers takes all requests as one batch. With dummy weights, both have random ones and
a stand-in for the tokenizer, and need no network. Other flags go to the engine.
"""

import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from vllm import LLM, EngineArgs, SamplingParams
from vllm.utils import FlexibleArgumentParser

QUESTION = "What is it?"
# For a stand-in tokenizer: the config's names for the ids of these tokens, and the placeholder.
STAND_INS = {
    "qwen": (
        {
            "vision_start_token": "<|vision_start|>",
            "image_token": "<|image_pad|>",
            "vision_end_token": "<|vision_end|>",
            "video_token": "<|video_pad|>",
        },
        "<|vision_start|><|image_pad|><|vision_end|>",
    ),
    "gemma3": (
        {"boi_token": "<boi>", "image_token": "<image>", "eoi_token": "<eoi>"},
        "<boi>",
    ),
}


def with_tokenizer(shapes, folder):
    """Copy a folder of shapes, with a tokenizer that has the model's marks. Returns a prompt."""
    config = transformers.AutoConfig.from_pretrained(shapes)
    marks, placeholder = next(x for name, x in STAND_INS.items() if name in config.model_type)
    shutil.copytree(shapes, folder, dirs_exist_ok=True)
    words = {token: f"word{token}" for token in range(config.get_text_config().vocab_size)}
    words |= {getattr(config, f"{name}_id"): text for name, text in marks.items()}
    backend = Tokenizer(models.WordLevel({text: x for x, text in words.items()}, "word9"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="word0", extra_special_tokens=marks
    )
    tokenizer.save_pretrained(folder)
    return f"user {placeholder} {QUESTION} assistant"


def load_peer(args, folder, device, dtype):
    """Transformers' model and processor, and the prompt."""
    kind = transformers.AutoModelForImageTextToText
    if args.load_format != "dummy":
        processor = transformers.AutoProcessor.from_pretrained(args.model)
        parts = [{"type": "image"}, {"type": "text", "text": QUESTION}]
        chat = [{"role": "user", "content": parts}]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        return kind.from_pretrained(args.model, dtype=dtype).to(device), processor, text
    text = with_tokenizer(Path(args.model), folder)
    args.model = folder
    with torch.device(device):
        peer = kind.from_config(transformers.AutoConfig.from_pretrained(folder), dtype=dtype)
    return peer.eval(), transformers.AutoProcessor.from_pretrained(folder), text


def main(folder):
    parser = FlexibleArgumentParser(description=__doc__)
    defaults = {"requests": 1, "output-len": 64, "runs": 3, "width": 640, "height": 480}
    for flag, default in defaults.items():
        parser.add_argument(f"--{flag}", type=int, default=default, help=f"Default: {default}.")
    EngineArgs.add_cli_args(parser).set_defaults(gpu_memory_utilization=0.4)  # The peer needs room.
    args = parser.parse_args()
    config, count, length = (
        EngineArgs.from_cli_args(args).create_engine_config(),
        args.requests,
        args.output_len,
    )
    device, dtype = config.device_config.platform, config.model_config.dtype
    peer, processor, text = load_peer(args, folder, device, dtype)
    with LLM(**vars(EngineArgs.from_cli_args(args))) as llm:

        def ours(images):
            prompts = [{"prompt": text, "multi_modal_data": {"image": each}} for each in images]
            params = SamplingParams(temperature=0, max_tokens=length, ignore_eos=True)
            return len(llm.generate(prompts, params, use_tqdm=False)[0].prompt_token_ids)

        def theirs(images):
            options = config.media_config.mm_processor_kwargs | {"return_tensors": "pt"}
            inputs = processor(text=[text] * count, images=[[each] for each in images], **options)
            lengths = {"min_new_tokens": length, "max_new_tokens": length}
            rows = peer.generate(**inputs.to(device, dtype), do_sample=False, **lengths).tolist()
            return len(rows[0]) - length

        seconds, tokens = {"ours": [], "transformers": []}, {}
        for run in range(1 + args.runs):
            noise = np.random.default_rng(run).integers(0, 256, (count, 6, 8, 3), np.uint8)
            images = [Image.fromarray(each).resize((args.width, args.height)) for each in noise]
            for name, answer in zip(seconds, (ours, theirs), strict=True):
                start = time.perf_counter()
                tokens[name] = answer(images)
                seconds[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    for name, median in medians.items():
        print(f"{name}: {median:.2f} s in {dtype}, for prompts of {tokens[name]} tokens")
    ratio = medians["transformers"] / medians["ours"]
    print(f"{ratio:.2f} times as fast, by the medians of {args.runs} runs")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
