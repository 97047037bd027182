// Decodes FP4 weights, whose bits lie as `vllm_kernels_triton.quantized.layout` has them.

// One of a word's four scales, as the pair of factors that `decode_e2m1` takes.
INLINE u32 e2m1_factors(u32 scales, int which) {
  u32 bytes = __byte_perm(scales, 0, 0x4040 + 0x0101 * which);
  return IS_BF16 ? bytes * 0x10 + 0x70007000 : bytes * 0x80;
}

// One of a word's four pairs of weights. Nothing is rounded, and the row's own scale is left out.
INLINE u32 decode_e2m1(u32 word, int field, u32 factors) {
  u32 pair = field < 3 ? word << 3 * field & 0x81C081C0
                       : word << 1 & 0x80008000 | word >> 3 & 0x01800180 | word >> 7 & 0x00400040;
  if (!IS_BF16) pair = pair & 0x80008000 | pair << 3 & 0x0E000E00;
  // Being volatile keeps this after the wait for a matmul that last read its register.
  asm volatile("mul.rn." TYPE "x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
  return pair;
}
