"""For `support.compile_kernels`: sparse attention, hyper-connections and KDA, at real sizes."""

import torch

from vllm import api


def launch_frontier(bind, dtype=torch.bfloat16):
    x, floats = torch.empty(16, 16384, dtype=dtype), torch.empty(24, 16384)
    ints, table = torch.empty(16, dtype=torch.int32), torch.empty(8, 2560, dtype=torch.int32)

    def pages(size, ratio=1):
        cache = torch.empty(1, -(-64 // ratio), size, dtype=dtype)
        return api.Pages(cache, table, ints, ints, ints, 64, ratio)

    def heads(count, dim):
        return torch.empty(16, count, dim, dtype=dtype)

    def attend(count, kv_heads, dim, *inputs, **options):
        op = bind(api.SparseAttentionOp(count, kv_heads, dim, 0.1, dtype, **options))
        for tokens in 1, 1024:
            op(torch.empty(tokens, count, dim, dtype=dtype), *inputs)

    chosen = bind(api.IndexOp(64, 128, 2048, dtype))(heads(64, 128), x[:, :64], pages(128))
    groups = bind(api.IndexOp(4, 256, 512, dtype))(heads(4, 256), None, pages(256, 4))
    attend(128, 1, 512, heads(128, 64), pages(576), chosen, extra_dim=64)
    attend(24, 2, 256, None, pages(1024), groups, pages(1024), own_values=True, span=4)
    attend(64, 1, 512, None, pages(512, 4), groups, pages(512), floats, window=128)
    attend(64, 1, 512, None, pages(512, 128), None, pages(512), floats, window=128)
    bind(api.StoreOp())(pages(576), x[:, :512], x[:, :64])
    bind(api.PoolOp(512, 4, True, dtype))(pages(2048), floats)
    bind(api.PoolOp(512, 128, False, dtype))(pages(1024), floats)
    norm = api.HeadNormOp(512, dtype, 1e-6, 64, interleaved=True, trailing=True)
    bind(norm)(heads(64, 512), x[0], floats, ints)

    block, post, comb = bind(api.HyperMixOp(4, 4096, 20, 1e-6, 1e-6, dtype))(x, *[floats] * 3)
    bind(api.HyperJoinOp(4, 4096, dtype))(block, x, post, comb)
    bind(api.HyperGateOp(4, 4096, dtype))(x, x)
    routing = api.Routing(experts=256, top_k=6, normalize=True)
    for hashed, guide in (False, floats), (True, ints):
        bind(api.SoftplusRouteOp(4096, routing, dtype, hashed))(block, block, guide, ints, ints)
    for decode_only in True, False:
        layout = api.StateLayout(api.StepShape(16, decode_only), ints.numpy(), ints, ints)
        bind(api.KDAOp(32, 128, -5.0, dtype))(x, block, x, floats, floats, floats, layout)
