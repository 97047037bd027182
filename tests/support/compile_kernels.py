"""Run as a program: builds Triton's kernels for cards that aren't there, such as `cuda:90`.

It prints a line of JSON for each. With `--once`, a kernel is built only for its first shape.
"""

import json
import re
import sys
from dataclasses import replace
from itertools import chain
from types import SimpleNamespace

import numpy as np
import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from support.compile_frontier import launch_frontier
from support.gpu import Interpreted
from vllm import api
from vllm.ops.base import OpBinder
from vllm.ops.hooks import KernelHooks
from vllm.plugins.hooks import load_hooks
from vllm.plugins.kinds import ATTENTION_BACKENDS
from vllm_kernels_cuda.tuning import tuning_for
from vllm_kernels_triton.activation_quant import ActivationQuant
from vllm_kernels_triton.attention import TritonAttention
from vllm_kernels_triton.attention.dual_chunk import TritonDualChunk
from vllm_kernels_triton.attention.mla import TritonMLA
from vllm_kernels_triton.experts.grouped import sort_pairs
from vllm_kernels_triton.invariant import InvariantLinear
from vllm_models.dual_chunk.reference import DualChunk, DualChunkSpec, DualChunkWeights
from vllm_models.dual_chunk.sparse import Sparsity

HALF, VOCAB = torch.bfloat16, 128256
SCHEMES = (
    api.QuantScheme(bits=4, group=128, offsets=True),
    api.QuantScheme(element="fp8", activations="fp8"),
    api.QuantScheme(element="fp4", bits=4, group=32),
)
SPEC = api.AttentionSpec(
    num_heads=32,
    num_kv_heads=8,
    head_dim=128,
    scale=0.1,
    retention=api.Retention(),
    qk_norm_eps=1e-6,
    rotary_dim=128,
    dtype=HALF,
    block_size=64,
    max_num_seqs=8,
)
RUN = triton.JITFunction.run


def only_compile(target, once):
    """From now on a launch only compiles. Returns where the kernels gather."""
    driver = SimpleNamespace(
        get_current_device=lambda: target.arch,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    kernels, seen = {}, set()

    def compile_only(self, *args, warmup, **kwargs):
        types = {x.dtype for x in tree_leaves(args) if isinstance(x, torch.Tensor)}
        kind = self.__name__, torch.float8_e4m3fnuz in types
        if not (once and kind in seen):
            kernel = RUN(self, *args, warmup=True, **kwargs)
            kernels[kernel.hash] = kernel
            seen.add(kind)

    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = compile_only
    return kernels


def binder(platform):
    return OpBinder(platform, chain(*load_hooks(KernelHooks).vllm_kernels(platform=platform))).bind


def stacks(op, count):
    return {k: torch.zeros(count, *shape, dtype=t) for k, (shape, t) in op.tensors().items()}


def launch_ops(platform):
    bind = binder(platform)
    x, logits = torch.empty(16, 4096, dtype=HALF), torch.empty(16, VOCAB, dtype=HALF)
    ints, floats = torch.empty(16, dtype=torch.int32), torch.empty(16)
    bind(api.PendingTokensOp())(ints, ints)
    bind(api.GatherOp(4096, HALF))(x, ints)
    bind(api.NormOp(4096, 1e-5, False, HALF))(x, x, x[0])
    activation = bind(api.ActivationOp("silu", True, HALF))
    activation(x)
    mlp = bind(api.ActivatedLinearOp(bind(api.LinearOp(4096, 16, False, HALF)), activation))
    mlp(x[:1], mlp.prepare({"weight": x}))
    (invariant := InvariantLinear(4096, 16, False, HALF)).setup(platform)
    invariant(x, (x, None))
    bind(api.GridRopeOp(32, 128, (16, 24, 24), HALF))(x, floats, ints[:15].view(5, 3))
    bind(api.MultiplyOp(4096, HALF))(x, x)
    bind(api.SigmoidGateOp(4096, HALF))(x, x)
    bind(api.SplitGatesOp(4, 256, HALF))(x)
    bind(api.GatedNormOp(4096, 512, 1e-5, True, HALF))(x, x, x[0])
    bind(api.WideQKNormOp(2048, 1024, 1e-5, HALF))(x, x[0])
    bind(api.MaskOp(VOCAB))(logits.float(), ints, ints)
    bind(api.PenaltyOp(VOCAB))(logits.float(), ints, ints, ints, floats)
    bind(api.CutoffOp(VOCAB))(logits, floats, ints, floats, floats)
    bind(api.SampleOp(VOCAB))(logits, floats, ints, floats)
    bind(api.LogprobsOp(VOCAB))(logits, ints[:, None])


def launch_lora(platform):
    bind = binder(platform)
    x, ints = torch.empty(16, 4096, dtype=HALF), torch.empty(48, dtype=torch.int32)
    weights, routing = api.LoraWeights(x, x, ints), api.LoraRouting(ints, ints, [])
    gated = bind(api.ActivationOp("silu", True, HALF))
    bind(api.LoraOp(4096, (2048, 2048), 16, False, gated, HALF))(x, x, weights, routing)
    bind(api.LoraOp(4096, (4096,), 64, False, None, HALF))(x, x, weights, routing)
    bind(api.LoraOp(VOCAB, (4096,), 16, True, None, HALF))(ints, x, weights, routing)


def launch_experts(platform):
    bind = binder(platform)
    size, inner, count = 2048, 768, 16
    routing = api.Routing(experts=count, top_k=8, groups=4, top_groups=2, group_leaders=2)
    route = bind(api.RouteOp(size, routing, HALF))
    activation = bind(api.ActivationOp("silu", True, HALF))
    gate_up = api.ActivatedLinearOp(api.LinearOp(size, 2 * inner, False, HALF), activation)
    experts = bind(api.ExpertsOp(count, 8, gate_up, api.LinearOp(inner, size, False, HALF), 2048))
    shapes = (count, 2 * inner, size), (count, size, inner)
    weights = experts.prepare(*({"weight": torch.empty(shape, dtype=HALF)} for shape in shapes))
    for tokens in 1, 2048:
        x, real = torch.empty(tokens, size, dtype=HALF), torch.empty(1, dtype=torch.int32)
        experts(x, *route(x, x[:count], torch.empty(count), real), weights, x)
    sort_pairs(torch.empty(2048, 8, dtype=torch.int32), count, 16, platform.tuning)


def launch_quantized(platform):
    bind = binder(platform)
    activation = bind(api.ActivationOp("silu", True, HALF))
    for scheme in SCHEMES:
        op = bind(api.QuantizedLinearOp(4096, 512, False, HALF, scheme))
        for tokens in 1, 100:
            op(torch.empty(tokens, 4096, dtype=HALF), op.pack(stacks(op, 1)), activation)


def launch_quantized_extras(platform):
    """Experts, an embedding with reordered columns, and a norm that quantizes."""
    bind = binder(platform)
    activation, x = bind(api.ActivationOp("silu", True, HALF)), torch.empty(16, 512, dtype=HALF)
    ids, scheme = torch.empty(16, 2, dtype=torch.int32), SCHEMES[1]

    up, down = (bind(api.QuantizedLinearOp(512, n, False, HALF, scheme)) for n in (1024, 512))
    experts = bind(api.ExpertsOp(4, 2, api.ActivatedLinearOp(up, activation), down, 2048))
    experts.prepare(stacks(up, 4), stacks(down, 4))
    platform.act_quants[512] = up.act_quant or ActivationQuant(torch.int8, 0)
    platform.act_quants[512].quantize(x, platform.tuning)
    bind(api.NormOp(512, 1e-5, False, HALF))(x, x, x[0])
    op = bind(api.QuantizedLinearOp(512, 512, False, HALF, replace(SCHEMES[0], reordered=True)))
    op.row_reader(op.pack(stacks(op, 1)))(ids[0])


def launch_largest_tiles(platform):
    """Each tiling of the quantized matmuls, and attention's widest heads and type."""
    bind, codes = binder(platform), api.QuantScheme(element="codes", books=2, tables=1)
    activation, more = bind(api.ActivationOp("silu", True, HALF)), replace(SCHEMES[1], group=128)
    integers = (api.QuantScheme(bits=bits, offsets=bits < 8) for bits in (2, 3, 8))
    for scheme in *SCHEMES, more, codes, *integers, api.QuantScheme(activations="int8"):
        up = bind(api.QuantizedLinearOp(1024, 2**15, False, HALF, scheme))
        down = bind(api.QuantizedLinearOp(2**14, 1024, False, HALF, scheme))
        up.prepare({kind: each[0] for kind, each in stacks(up, 1).items()}, activation)
        experts = bind(api.ExpertsOp(1, 1, api.ActivatedLinearOp(up, activation), down, 2048))
        experts.prepare(stacks(up, 1), stacks(down, 1))
    for dim, dtype in (256, HALF), (256, torch.float32), (64, HALF):
        spec = replace(SPEC, head_dim=dim, dtype=dtype, rotary_dim=0, qk_norm_eps=None)
        weights = api.AttentionWeights(None, None, None)
        launch_steps(TritonAttention(spec, platform), weights, 48 * dim)


def launch_8_bit_cache(platform):
    dtype = torch.float8_e4m3fn if platform.tuning.fp8 else torch.float8_e5m2
    spec = replace(SPEC, cache_dtype=dtype)
    backends = map(ATTENTION_BACKENDS.load, platform.attention_backends)
    backend = next(each for each in backends if not each.refusal(spec, platform))(spec, platform)
    gain = torch.empty(128, dtype=HALF)
    launch_steps(
        backend, api.AttentionWeights(torch.empty(8, 128), gain, gain, torch.ones(2)), 6144
    )


def launch_attention(platform):
    backend, gain = TritonAttention(SPEC, platform), torch.empty(128, dtype=HALF)
    weights = api.AttentionWeights(torch.empty(8, 128), gain, gain)
    launch_steps(backend, weights, 6144)
    by_rows = weights._replace(rope_rows=torch.empty(8, dtype=torch.int32))
    launch_steps(TritonAttention(replace(SPEC, rope_rows=True), platform), by_rows, 6144)

    spec = replace(SPEC, num_heads=16, num_kv_heads=1, head_dim=192, rotary_dim=64)
    latent = api.MLASpec(**vars(spec), latent_dim=512, value_dim=128)
    matrices = torch.empty(16, 128, 512, dtype=HALF)
    weights = api.MLAWeights(weights.rope, gain, matrices, matrices)
    launch_steps(TritonMLA(latent, platform), weights, 16 * 192 + 576)


def launch_dual_chunk(platform):
    sparsity = Sparsity(threshold=32768, probes=64, max_spread=0)
    spec = DualChunkSpec(
        num_heads=28,
        num_kv_heads=4,
        head_dim=128,
        scale=0.1,
        retention=api.Retention(),
        qk_norm_eps=None,
        rotary_dim=128,
        dtype=HALF,
        block_size=64,
        max_num_seqs=8,
        dual_chunk=DualChunk(reach=262144, chunk=253952, trained=262144, sparsity=sparsity),
    )
    weights = DualChunkWeights(api.AttentionWeights(torch.empty(8, 128), None, None), None)
    launch_steps(TritonDualChunk(spec, platform), weights, 36 * 128)


def launch_steps(backend, weights, width):
    table, zero = torch.zeros(8, 8, dtype=torch.int32), np.zeros(1, np.int32)
    for tokens in 1, 2:
        shape = api.StepShape(tokens, decode_only=tokens == 1)
        layout = api.BatchLayout(shape, zero, zero, zero + tokens, table.numpy(), *[table] * 3)
        plan = backend.plan(layout, api.Staging(backend.platform, 2**14))
        qkv = torch.empty(tokens, width, dtype=backend.spec.dtype)
        backend.forward(qkv, weights, backend.allocate(1), plan)


def launch_state(platform):
    bind = binder(platform)
    x, ints = torch.empty(16, 8192, dtype=HALF), torch.empty(96, dtype=torch.int32)
    floats, modes = torch.empty(16), x[:, :16]
    for decode_only in True, False:
        layout = api.StateLayout(api.StepShape(16, decode_only), ints.numpy(), ints, ints)
        bind(api.ConvolutionOp(8192, 4, "silu", HALF))(x, x, x, x, layout)
        weights = api.ScanWeights(floats, floats, floats)
        bind(api.ScanOp(8192, 16, HALF))(x, x, modes, modes, x, weights, floats, layout)
        weights, scan = api.SSDWeights(*weights), api.SSDOp(64, 64, 8, 128, (0.0, 9.0), HALF)
        bind(scan)(x[:, :4096], x, x, x, weights, floats, layout)
        weights, rule = (
            api.DeltaRuleWeights(floats, floats, x[0]),
            api.DeltaRuleOp(16, 32, 128, 128, 1e-6, HALF),
        )
        bind(rule)(x, x[:, :4096], x, weights, floats, layout)
        bind(api.DeltaScanOp(16, 32, 128, 128, HALF))(x, x.float(), floats, layout)


def build(name, once):
    backend, arch = name.split(":")
    if backend == "cuda":
        kernels, platform = only_compile(GPUTarget(backend, int(arch), 32), once), Interpreted()
        platform.tuning = tuning_for(divmod(int(arch), 10), 100)
    else:
        from support.rocm import rocm_platform

        kernels = only_compile(GPUTarget(backend, arch, 64), once)
        platform = rocm_platform(arch, 304)()
    launch_attention(platform)
    launch_ops(platform)
    launch_experts(platform)
    launch_quantized(platform)
    launch_lora(platform)
    launch_state(platform)
    launch_dual_chunk(platform)
    if name != "cuda:86":
        launch_frontier(binder(platform))
    if name not in ("cuda:86", "cuda:90"):  # Tests on an H100 run these.
        launch_quantized_extras(platform)
        launch_8_bit_cache(platform)
        if not once:
            launch_largest_tiles(platform)
    return list(kernels.values())


def report(kernel):
    facts = {"name": kernel.name, "shared": kernel.metadata.shared}
    if assembly := kernel.asm.get("amdgcn"):
        for key in "wavefront_size", "vgpr_spill_count", "amdhsa_float_denorm_mode_32":
            facts[key] = int(re.search(rf"\.{key}:?\s+(\d+)", assembly)[1])
        facts["threads"] = 64 * kernel.metadata.num_warps
        facts["mfma"] = sorted(set(re.findall(r"v_mfma_\w+", assembly)))
    return facts


if __name__ == "__main__":
    for target in (word for word in sys.argv[1:] if word != "--once"):
        for kernel in build(target, "--once" in sys.argv):
            print(json.dumps({"target": target} | report(kernel)))
