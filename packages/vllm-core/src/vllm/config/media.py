"""From the arguments about images, video and audio to their config."""

from pathlib import Path
from typing import Any

from vllm import checks
from vllm.config import MediaConfig, ModelConfig
from vllm.config.args import EngineArgs

# A config with none of these is of a model that reads only text.
_SIGNS = ("vision_config", "audio_config", "is_encoder_decoder")


def may_be_multimodal(model: ModelConfig) -> bool:
    """Known without importing the model's code."""
    return any(getattr(model.hf_config, sign, None) for sign in _SIGNS)


def media_settings(args: EngineArgs) -> dict[str, Any]:
    """The fields of `MediaConfig` that aren't just the argument of their name."""
    limits = MediaConfig().limit_mm_per_prompt
    for modality in limits:
        limit = (args.limit_mm_per_prompt or {}).get(modality)
        limit = limit.get("count") if isinstance(limit, dict) else limit
        if limit is not None:
            limits[modality] = checks.integer("limit_mm_per_prompt", limit, 0)
        if args.language_model_only:
            limits[modality] = 0
    settings: dict[str, Any] = {"limit_mm_per_prompt": limits}
    decoding = checks.mapping("media_io_kwargs", args.media_io_kwargs or {})
    if decoding.get("image"):
        checks.unsupported("media_io_kwargs.image", "settings for decoding images")
    video = checks.mapping("media_io_kwargs.video", decoding.get("video") or {})
    if (frames := video.get("num_frames")) not in (None, -1):
        settings["video_num_frames"] = checks.integer("media_io_kwargs.video", frames, 1)
    if (fps := video.get("fps")) not in (None, -1):
        settings["video_fps"] = checks.number("media_io_kwargs.video", fps, 0, open_low=True)
    if given := args.allowed_local_media_path:
        if not (folder := Path(given).expanduser()).is_dir():
            checks.refuse("allowed_local_media_path", given, "a folder")
        settings["allowed_local_media_path"] = str(folder.resolve())
    listed = args.allowed_media_domains or []
    names = [listed] if isinstance(listed, str) else checks.items("allowed_media_domains", listed)
    words = " ".join(checks.text("allowed_media_domains", name) for name in names)
    settings["allowed_media_domains"] = domains = tuple(words.lower().replace(",", " ").split())
    for domain in domains:
        if set(domain) & set("/*") or domain.count(":") == 1:
            checks.refuse("allowed_media_domains", domain, "whole host names, such as example.com")
    return settings
