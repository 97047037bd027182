"""Looking up 4-bit indices in a table of sixteen bytes, which lies in four registers."""

import triton
import triton.language as tl


@triton.jit
def look_up(indices: tl.tensor, FMT: tl.constexpr) -> tl.tensor:
    """From the four indices in each int32's low half, to their levels as its four bytes."""
    within = indices & 0x7777
    lower = _permute(_table(within, FMT, 0), _table(within, FMT, 1), within, FMT.ptx)
    upper = _permute(_table(within, FMT, 2), _table(within, FMT, 3), within, FMT.ptx)
    return _permute(lower, upper, (indices & 0x8888) >> 1 | 0x3210, FMT.ptx)


@triton.jit
def _table(like: tl.tensor, FMT: tl.constexpr, WORD: tl.constexpr) -> tl.tensor:
    word: tl.constexpr = FMT.levels // 2 ** (32 * WORD) % 2**32
    return tl.full(like.shape, word, tl.uint32).to(tl.int32, bitcast=True)


@triton.jit
def _permute(a: tl.tensor, b: tl.tensor, selectors: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Each of the four lowest nibbles of `selectors` picks one of the bytes of `a` and `b`."""
    if PTX:
        picked = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;",
            "=r,r,r,r",
            [a, b, selectors],
            tl.int32,
            is_pure=True,
            pack=1,
        )
    else:
        picked = tl.zeros_like(selectors)
        for place in tl.static_range(4):
            selector = selectors >> 4 * place & 7
            picked |= (tl.where(selector < 4, a, b) >> (selector & 3) * 8 & 255) << 8 * place
    return picked
