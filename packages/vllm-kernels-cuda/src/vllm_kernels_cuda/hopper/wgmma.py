"""Writes the wgmma (warpgroup MMA) instructions, whose operand lists C++ can't build."""

_FUNCTION = """
__device__ __forceinline__ void {name}(float (&d)[{size}], {left}, u64 b, int adds) {{
  asm volatile(
      "{{ .reg .pred p; setp.ne.b32 p, %{adds}, 0; "
      "wgmma.mma_async.sync.aligned.m64n{width}{types} {{{sums}}}, {a}, %{size}, p, 1, 1{end}; }}"
      : {outputs} : "l"(b), "r"(adds), {inputs});
}}
"""
_HALVES = 'k16.f32." OPERAND "." OPERAND "'


def wgmma_header(widths: tuple[int, ...]) -> str:
    """For each width N, the forms of `d[64, N] (+)= a[64, K] b[K, N]`, where K takes 32 bytes.

    `a` is in shared memory or in registers. Operands in shared memory are stored with the inner
    dimension contiguous, except that `wgmma_trans_a` takes `a` as [K, 64], and `wgmma_trans_b`
    takes `b` as [K, N].
    """
    functions = []
    for width in sorted(set(widths)):
        size = width // 2
        common = {
            "width": width,
            "size": size,
            "adds": size + 1,
            "sums": ", ".join(f"%{i}" for i in range(size)),
            "outputs": ", ".join(f'"+f"(d[{i}])' for i in range(size)),
        }
        shared = {"left": "u64 a", "a": f"%{size + 2}", "inputs": '"l"(a)'}
        registers = {
            "left": "const u32 (&a)[4]",
            "a": "{" + ", ".join(f"%{size + 2 + i}" for i in range(4)) + "}",
            "inputs": ", ".join(f'"r"(a[{i}])' for i in range(4)),
        }
        forms = (
            ("wgmma", _HALVES, shared, ", 0, 0"),
            ("wgmma", _HALVES, registers, ", 0"),
            ("wgmma_trans_a", _HALVES, shared, ", 1, 0"),
            ("wgmma_trans_b", _HALVES, registers, ", 1"),
            ("wgmma_fp8", "k32.f32.e4m3.e4m3", shared, ""),
        )
        for name, types, left, end in forms:
            functions.append(_FUNCTION.format(name=name, types=types, end=end, **common, **left))
    return "".join(functions)
