"""Attention that Transformers lacks, written out in full from its papers.

Each function takes the place of a Transformers model's own. That model is run with every position
at zero, so that queries and keys arrive unrotated, as [1, heads, tokens, features].
"""

import torch
import torch.nn.functional as F
import transformers


def attention_of(config):
    """The name of the function that a config calls for, if any."""
    if getattr(config, "dual_chunk_attention_config", None):
        return "dual_chunk"
    return "convolved" if hasattr(config, "conv_window") else None


def rope_scores(query, key, distances, theta):
    """[heads, i, j]: RoPE's score depends only on how far apart it takes i and j to be."""
    key, size = key.repeat_interleave(len(query) // len(key), dim=0), query.shape[-1]
    query, key = (torch.complex(*x.chunk(2, dim=-1)) for x in (query, key))
    scores = 0
    for pair in range(size // 2):
        turn = torch.exp(1j * distances * theta ** (-2 * pair / size))
        scores += (query[:, :, None, pair] * key[:, None, :, pair].conj() * turn).real
    return scores / size**0.5


def mix(scores, seen, value):
    probs = scores.masked_fill(~seen, -torch.inf).softmax(-1)
    out = probs @ value.repeat_interleave(len(scores) // len(value), dim=0)
    return out.transpose(0, 1)[None], None


def chunk_distances(i, j, chunk_size, local_size, continuous=False):
    """An et al. (2024), section 3. With `continuous`, figure 5b of the Qwen2.5-1M report."""
    c, s = chunk_size, chunk_size - local_size
    successive = torch.where((i % s < local_size) | continuous, s + i % s, c - 1)
    inter = c - 1 + i % s * continuous
    apart = i // s - j // s
    return torch.where(apart == 0, i % s, torch.where(apart == 1, successive, inter)) - j % s


def sparse_mask(estimates, budgets, probes):
    """Jiang et al. (2024), algorithm 2, for a prompt in one step. Diagonals take whole tiles."""
    length, masks = estimates.shape[-1], []
    i, j = torch.arange(length)[:, None], torch.arange(length)
    for head, scores in enumerate(estimates.cpu()):
        probs = scores.masked_fill(i < j, -torch.inf).softmax(-1)
        probs[:-probes] = 0
        _, verticals, slashes, _ = budgets[str(head)]
        by_distance = torch.stack([probs.diagonal(-distance).sum() for distance in range(length)])
        columns = [*range(30), *(30 + probs.sum(0)[30:].topk(verticals).indices).tolist()]
        distances = [*range(100), *(100 + by_distance[100:].topk(slashes).indices).tolist()]
        bands = {band for each in distances for band in (each // 64, -(-each // 64))}
        on_slash = torch.isin(i // 64 - j // 64, torch.tensor(list(bands)))
        masks.append(on_slash | torch.isin(j, torch.tensor(columns)))
    return torch.stack(masks).to(estimates.device)


def dual_chunk(module, query, key, value, *mask, **unused):
    config, theta = module.config.dual_chunk_attention_config, module.config.rope_parameters
    j = torch.arange(query.shape[2], device=query.device)
    i, sizes = j[:, None], (config["chunk_size"], config["local_size"])
    # The report's equation 1.
    sharpness = 0.1 * ((i + 1) / config["original_max_position_embeddings"]).clamp(min=1).log() + 1

    def scores(continuous):
        distances = chunk_distances(i, j, *sizes, continuous)
        return rope_scores(query[0], key[0], distances, theta["rope_theta"]) * sharpness

    seen = j <= i
    if budgets := config.get("sparse_attention_config"):
        seen = seen & sparse_mask(scores(True), budgets[module.layer_idx], 64)
    return mix(scores(False), seen, value[0])


def taps(config, layer):
    """Baichuan-M1's weights for the token before and the token itself: [keys, values][heads, 2]."""
    windowed = layer in config["sliding_window_layers"]
    heads = config["num_swa_key_value_heads" if windowed else "num_key_value_heads"]
    return torch.rand(2, heads, 2, generator=torch.Generator().manual_seed(layer)) + 0.2


def convolved(module, query, key, value, *mask, **unused):
    """The Baichuan-M1 report: a short convolution of keys and values, before RoPE."""
    config, layer = module.config, module.layer_idx
    windowed = layer in config.sliding_window_layers
    heads = config.num_swa_attention_heads if windowed else config.num_attention_heads
    query, key, value = (
        x[0]
        .transpose(0, 1)
        .flatten(1)
        .unflatten(1, (-1, config.hidden_size // heads))
        .transpose(0, 1)
        for x in (query, key, value)
    )
    weights = taps(vars(config), layer).to(query.device)[..., None, None]
    key, value = (
        own[:, 0] * F.pad(x, (0, 0, 1, -1)) + own[:, 1] * x
        for x, own in zip((key, value), weights, strict=True)
    )
    positions = torch.arange(query.shape[1], device=query.device)
    distances = positions[:, None] - positions
    seen = (distances >= 0) & (distances < (config.sliding_window if windowed else torch.inf))
    return mix(
        rope_scores(query, key, distances, config.rope_parameters["rope_theta"]), seen, value
    )


transformers.AttentionInterface.register("dual_chunk", dual_chunk)
transformers.AttentionInterface.register("convolved", convolved)
