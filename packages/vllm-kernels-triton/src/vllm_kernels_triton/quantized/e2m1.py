"""Decoding FP4 with shifts and masks. `layout` says where its bits lie.

Put at a wider float's sign, the two lowest bits of its exponent and the highest of its mantissa, an
e2m1 value reads as itself times that type's least normal number.
"""

import triton
import triton.language as tl

from vllm_kernels_triton.quantized import layout

STEP = tl.constexpr(layout.STEP)


@triton.jit
def load_step_scales(w: tl.tuple, steps: tl.tensor, GROUP: tl.constexpr) -> tl.tuple:
    """For the steps [n, 1], counted from the first row's: the bytes of each half's scales."""
    if GROUP == 32:
        first = tl.load(w[1] + steps)
        return first, first
    else:
        return tl.load(w[1] + 2 * steps), tl.load(w[1] + 2 * steps + 1)


@triton.jit
def decode_step(
    words: tl.tensor, scales: tl.tuple, FMT: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """From int32 [n, STEP / 8] to [n, STEP]. Nothing is rounded, and global scales are left out."""
    count: tl.constexpr = words.shape[0]
    words = words.to(tl.uint32, bitcast=True).reshape(count, 4, 1, 4).permute(0, 3, 2, 1)
    fields = tl.arange(0, 4).to(tl.uint32)[None, None, :, None]
    last = words << 1 & 0x80008000 | words >> 3 & 0x01800180 | words >> 7 & 0x00400040
    pairs = tl.where(fields < 3, words << 3 * fields & 0x81C081C0, last).reshape(count, STEP // 2)

    groups = tl.arange(0, STEP // 2)[None, :] // (FMT.group // 2)
    factors = (tl.where(groups < 4, scales[0], scales[1]) >> groups % 4 * 8 & 255).to(tl.uint32)
    if TYPE.is_fp16():
        pairs, factors = pairs & 0x80008000 | pairs << 3 & 0x0E000E00, factors * 0x00800080
    else:  # These scales are 2 ** 112 times too large, which makes the products those of float16.
        factors = factors * 0x00100010 + 0x70007000
    if FMT.ptx:
        pairs = tl.inline_asm_elementwise(
            "mul.rn.f16x2 $0, $1, $2;"
            if TYPE.is_fp16()
            else "{ .reg .b32 z; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, $2, z; }",
            "=r,r,r",
            [pairs, factors],
            tl.uint32,
            is_pure=True,
            pack=1,
        )
    else:
        pairs = (
            _multiply_low(pairs, factors, TYPE) | _multiply_low(pairs >> 16, factors, TYPE) << 16
        )
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    return halves.reshape(count, STEP).to(TYPE, bitcast=True)


@triton.jit
def _multiply_low(a: tl.tensor, b: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """The product of the numbers in the words' low halves, in its own."""
    if TYPE.is_fp16():
        product = a.to(tl.uint16).to(TYPE, bitcast=True) * b.to(tl.uint16).to(TYPE, bitcast=True)
        bits = product.to(tl.uint16, bitcast=True).to(tl.uint32)
    else:
        product = (a << 16).to(tl.float32, bitcast=True) * (b << 16).to(tl.float32, bitcast=True)
        bits = product.to(tl.uint32, bitcast=True) >> 16
    return bits
