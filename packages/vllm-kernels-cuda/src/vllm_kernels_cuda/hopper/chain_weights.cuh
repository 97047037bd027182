// The inner loop of `chain.cu`. A warp multiplies one slice of a stage's 16 rows on the tensor
// cores, where each unit's inputs are a column of the right operand. A lane takes 16 bytes of each
// of two rows, and the inputs in the same order.

// The results are in lanes 0, 4, 8 and so on: d[0] for one unit, and d[3] for the other.
INLINE void mma(float (&d)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 {%0, %1, %2, %3},"
      "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// One of the two pairs of e4m3 in a word.
INLINE u32 upcast(u32 bytes, int pair) {
  u32 wide;
  if (IS_BF16) {  // The same bits, with a wider exponent, are 2 ** 120 times too small.
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(wide) : "r"(bytes), "r"(pair ? 0xB3A2 : 0x9180));
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(wide) : "r"(wide << 4 & 0x87F087F0), "r"(0x7B807B80));
  } else {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"(Half(bytes >> 16 * pair)));
  }
  return wide;
}

// A pair of 4-bit weights, each plus RAISED: a field in the last bits of a power of two adds to it.
constexpr float RAISED = IS_BF16 ? 128 + 8 : 1024 + 8;
INLINE u32 raise(u32 fields, int field) {
  u32 pair;
  asm("lop3.b32 %0, %1, 0x000F000F, %2, 0xEA;"
      : "=r"(pair) : "r"(fields >> 4 * field), "r"(IS_BF16 ? 0x43004300 : 0x64006400));
  return pair;
}

INLINE float float16_of(u32 pair, int which) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(Half(pair >> 16 * which)));
  return x;
}

// Only eight lanes hold those two columns, so the others leave `x` as it is.
INLINE void read_inputs(uint4& x, u32 from) {
  asm volatile("{ .reg .pred p; setp.lt.u32 p, %5, 8; @p ld.shared.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w) : "r"(from), "r"(threadIdx.x % 32));
}

INLINE void mma_e2m1(float (&d)[4], uint4 low, uint4 high, const u32 (&scales)[2], uint4* inputs) {
  UNROLL for (int chunk = 0; chunk < 4; chunk++) {
    auto pair = [&](int unit, int field) {
      return decode_e2m1(word(unit ? high : low, chunk), field, e2m1_factors(scales[unit], chunk));
    };
    UNROLL for (int i = 0; i < 4; i += 2)
      mma(d, pair(0, i), pair(1, i), pair(0, i + 1), pair(1, i + 1),
          word(inputs[chunk], i), word(inputs[chunk], i + 1));
  }
}

template <int BITS>
INLINE void mma_chunks(float (&d)[4], uint4 low, uint4 high, uint4 (&inputs)[16 / BITS]) {
  UNROLL for (int chunk = 0; chunk < 16 / BITS; chunk++) {
    uint4 x = inputs[chunk];
    UNROLL for (int i = 0; i < 4; i += 2) {
      auto pair = [&](uint4 weights, int j) {
        if (BITS == 8) return upcast(word(weights, 2 * chunk + j / 2), j % 2);
        return BITS == 4 ? raise(word(weights, j), chunk) : word(weights, j);
      };
      mma(d, pair(low, i), pair(high, i), pair(low, i + 1), pair(high, i + 1),
                  word(x, i), word(x, i + 1));
    }
  }
}

// Leaves each warp's part of the block's rows in `sums`, [rows, WARPS], which moves on past them.
template <int BITS, bool E2M1 = false>
INLINE void multiply(const Arguments& a, const Link& link, RowRange range, char* ring,
                     PipelineState& pipe, const uint4* x, float*& sums) {
  int warp = warp_index(), lane = threadIdx.x % 32;
  int row = lane / 8 + lane / 4 % 2 * 4;  // So that a quarter of the warp covers all banks.
  bool has_offsets = link.offsets;
  if (link.is(EXPERTS_DOWN) && lane >= 4) x += range.slices * (ROW_BYTES / BITS);
  uint4 inputs[2][16 / BITS] = {};
  NO_UNROLL for (int first = range.first; first < range.end; first += range.stride) {
    float totals[2] = {}, d[2][4] = {};
    NO_UNROLL for (int slice = warp; slice < range.slices + warp; slice += WARPS,
                pipe.advance(a.stages)) {
      char* stage = ring + pipe.stage * STAGE_BYTES;
      bool inside = slice < range.slices;
      uint4 weights[2][2];
      u32 scales[2], offsets[2];
      UNROLL for (int half = 0; half < 2; half++)
        UNROLL for (int i = 0; i < 16 / BITS; i++) {
          int part = min(slice, range.slices - 1) * 8 + 4 * half + lane % 4;
          read_inputs(inputs[half][i], smem_addr(x + part * (16 / BITS) + i));
        }
      full[pipe.stage].wait(pipe.parity);
      UNROLL for (int i = 0; i < 2; i++) {
        char* line = stage + i * UNIT_BYTES + (warp * UNIT + row) * ROW_BYTES;
        UNROLL for (int half = 0; half < 2; half++)
          weights[half][i] = *(uint4*)(line + (4 * half + lane % 4 ^ row) * 16);
        u32* factors = (u32*)(stage + 2 * UNIT_BYTES) + (i * UNIT + row) * WARPS + warp;
        if (BITS < 16) scales[i] = *factors;
        if (BITS == 4) offsets[i] = has_offsets ? factors[128] : 0;
      }
      __syncwarp();
      if (lane == 0) empty[pipe.stage].arrive();
      if (!inside) continue;
      UNROLL for (int half = 0; half < 2; half++) {
        if (E2M1) {
          auto& factors = half ? offsets : scales;
          mma_e2m1(d[half], weights[half][0], weights[half][1], factors, inputs[half]);
          continue;
        }
        if (BITS < 16) UNROLL for (float& each : d[half]) each = 0;
        mma_chunks<BITS>(d[half], weights[half][0], weights[half][1], inputs[half]);
        UNROLL for (int i = 0; i < 2; i++) {
          if (BITS == 8) totals[i] += d[half][3 * i] * __uint_as_float(scales[i]);
          if (BITS == 4) {
            float sum = group_sums[2 * slice + half];
            totals[i] += (d[half][3 * i] - RAISED * sum) * float16_of(scales[i], half);
            totals[i] += sum * float16_of(offsets[i], half);
          }
        }
      }
    }
    if (lane % 4 == 0)
      UNROLL for (int i = 0; i < 2; i++)
        sums[(i * UNIT + row) * WARPS + warp] =
            BITS < 16 && !E2M1 ? totals[i] : d[0][3 * i] + d[1][3 * i];
    sums += 2 * UNIT * WARPS;
  }
}
