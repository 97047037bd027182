"""Videos for Qwen3-VL and Qwen3.5, without torchvision, which Transformers' own processor needs."""

import numpy as np
import torch

from support.engines import greedy
from support.vision import VIDEO
from vllm.testing import random_image

MARK = "<|vision_start|><|video_pad|><|vision_end|>"


def clip(frames, width, height, seed=0):
    return np.stack([random_image(width, height, seed + each) for each in range(frames)])


def check_video(case, llm, frames, indices, fps):
    """`frames` must need no resizing. Each is cut into patches as an image is."""
    oracle, tokenizer, image = case.oracle, case.oracle.processor.tokenizer, random_image(24, 16)
    metadata = {"fps": fps, "frames_indices": indices, "total_num_frames": indices[-1] + 1}
    data = {"video": (frames, metadata), "image": image}
    prompt = {"prompt": f"watch:{MARK} then {case.placeholder}?", "multi_modal_data": data}
    (output,) = llm.generate(prompt, greedy(case.new_tokens, logprobs=3), use_tqdm=False)

    times = oracle.processor._calculate_timestamps(list(indices), fps, 2)
    cut = oracle.processor.image_processor([*frames, frames[-1]][: 2 * len(times)], do_resize=False)
    _, rows, columns = np.asarray(cut["image_grid_thw"])[0].tolist()
    run = MARK.replace("<|video_pad|>", "<|video_pad|>" * (rows * columns // 4))
    text = prompt["prompt"].replace(MARK, "".join(f"<{x:.1f} seconds>{run}" for x in times))
    ids = oracle.show(text.replace("<|video_pad|>", "<|end|>"), [image])  # Or it would be refused.
    ids = [VIDEO if each == tokenizer.convert_tokens_to_ids("<|end|>") else each for each in ids]
    assert output.prompt_token_ids == ids and tokenizer.convert_tokens_to_ids(":<") in ids
    stills = torch.as_tensor(cut["pixel_values"]).view(len(times), 2, rows * columns, 3, 2, -1)
    oracle.shown["pixel_values_videos"] = (
        stills[..., 0, :].permute(0, 2, 3, 1, 4).flatten(2).flatten(0, 1)
    )
    oracle.shown["video_grid_thw"] = torch.tensor([[len(times), rows, columns]])
    oracle.shown["mm_token_type_ids"][0, torch.tensor(ids) == VIDEO] = 2
    oracle.check(output, case.tolerance)
    return output
