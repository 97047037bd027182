"""What Transformers' image processors and models make of a prompt with images."""

import torch
import transformers

from support.checkpoints import random_prompts
from support.engines import greedy
from support.oracle import Oracle
from support.vision import IMAGE, PLACEHOLDERS, picture


class VisionOracle(Oracle):
    def __init__(self, folder, device="cpu"):
        super().__init__(folder, device=device)
        self._gridded = self.model.config.model_type == "qwen2_5_vl"
        name = "Qwen2VLImageProcessorPil" if self._gridded else "CLIPImageProcessorPil"
        self._processor = getattr(transformers, name).from_pretrained(folder)
        self._inputs = {}

    def expand(self, ids, images):
        """`ids` with each image's placeholder repeated as Transformers' processors do."""
        if self._gridded:
            grids = [self._processor(image)["image_grid_thw"][0] for image in images]
            counts = iter(int(grid.prod()) // self._processor.merge_size**2 for grid in grids)
        else:
            vision = self.model.config.vision_config
            full = self.model.config.vision_feature_select_strategy == "full"
            counts = iter([(vision.image_size // vision.patch_size) ** 2 + full] * len(images))
        return [x for token in ids for x in [token] * (next(counts) if token == IMAGE else 1)]

    def show(self, images):
        """Take the placeholders in what follows to stand for `images`."""
        self._inputs = {}
        if images:
            self._inputs = self._processor(images, return_tensors="pt").to(self.model.device)
        return self

    @torch.inference_mode()
    def logits(self, ids):
        batch = torch.tensor([ids], device=self.model.device)
        extras = {"mm_token_type_ids": (batch == IMAGE).int()} if self._gridded else {}
        self.model.model.rope_deltas = None  # It would carry them over from the call before.
        with torch.backends.cudnn.flags(enabled=False):  # Its float32 has only 10 bits.
            return self.model(batch, **self._inputs, **extras, use_cache=False).logits[0].cpu()


def with_images(family, *parts, seed=0):
    """A prompt of token ids. Each part is an image, or a number of random tokens."""
    ids, images = [], [part for part in parts if not isinstance(part, int)]
    for part in parts:
        is_text = isinstance(part, int)
        ids += random_prompts(part, seed=seed + len(ids))[0] if is_text else PLACEHOLDERS[family]
    return {"prompt_token_ids": ids, "multi_modal_data": {"image": images}}


def mixed_prompts(family):
    """Images that must shrink and grow, with ragged windows, repeated, first, last, and none."""
    twice = picture(40, 56)
    layouts = [
        (5, picture(300, 170, 1), 3, twice, picture(9, 5, 2), 7),
        (picture(48, 48, 3), 1),
        (30,),
        (2, twice, 1, picture(48, 48, 4)),
        (1, picture(8, 120, 5), 9),
    ]
    return [with_images(family, *parts, seed=seed) for seed, parts in enumerate(layouts)]


def check_images(llm, oracle, prompts, new_tokens=8, tolerance=2e-4, **values):
    outputs = llm.generate(prompts, greedy(new_tokens, logprobs=2, **values), use_tqdm=False)
    for prompt, output in zip(prompts, outputs, strict=True):
        images = prompt["multi_modal_data"]["image"]
        assert output.prompt_token_ids == oracle.expand(prompt["prompt_token_ids"], images)
        oracle.show(images).check(output, tolerance)
    return outputs


class TiledOracle(Oracle):
    """It takes text, which Transformers' own processor expands."""

    def __init__(self, folder):
        super().__init__(folder)
        config = self.model.config
        across = config.vision_config.image_size // config.vision_config.patch_size
        self.processor = transformers.Idefics3Processor(
            transformers.Idefics3ImageProcessorPil.from_pretrained(folder),
            transformers.AutoTokenizer.from_pretrained(folder),
            image_seq_len=(across // config.scale_factor) ** 2,
        )

    def show(self, text, images, **options):
        """Returns the prompt's ids."""
        inputs = self.processor(text=text, images=[images], return_tensors="pt", **options)
        self._pixels = inputs["pixel_values"]
        return inputs["input_ids"][0].tolist()

    @torch.inference_mode()
    def logits(self, ids):
        return self.model(torch.tensor([ids]), pixel_values=self._pixels, use_cache=False).logits[0]
