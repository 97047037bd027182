// How the blocks of `chain.cu` hand results on, and get a link's input into shared memory.
// A chunk is 8 features, and the workers take chunks in turn.

constexpr int GROUP = 128;  // Inputs that share a 4-bit weight's scale.

__shared__ float group_sums[MAX_INPUTS / GROUP];

INLINE void put(Vector vector, Half* mailbox, int pair, u32 value) {
  if (vector.mail >= 0)
    asm volatile("st.relaxed.gpu.u32 [%0], %1;"
                 :: "l"((u32*)(mailbox + vector.mail) + pair), "r"(value) : "memory");
  ((u32*)vector.data)[pair] = value;
}

INLINE void put(Vector vector, Half* mailbox, int chunk, uint4 x) {
  if (vector.mail >= 0)
    asm volatile("st.relaxed.gpu.v4.u32 [%0], {%1, %2, %3, %4};"
                 :: "l"(mailbox + vector.mail + 8 * chunk), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w)
                 : "memory");
  ((uint4*)vector.data)[chunk] = x;
}

INLINE u32 load_relaxed(const u32* from) {
  u32 value;
  asm volatile("ld.relaxed.gpu.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

// One pair of a vector's features. If it is mailed, it may still be EMPTY.
INLINE u32 peek(Vector vector, const Half* mailbox, int pair) {
  return load_relaxed((const u32*)(vector.mail >= 0 ? mailbox + vector.mail : vector.data) + pair);
}

INLINE float2 complete(u32 seen, Vector vector, const Half* mailbox, int pair) {
  NO_UNROLL while (vector.mail >= 0 && seen == EMPTY) seen = peek(vector, mailbox, pair);
  return unpack(seen);
}

// A worker's next N chunks of a vector, from `first` on. Those past `size` features are zero.
template <int N> struct Chunks {
  uint4 values[N];
  const uint4* from;
  bool mailed;

  INLINE Chunks(Vector vector, const Half* mailbox, int first, int size) : values{} {
    int own = first + threadIdx.x;
    mailed = vector.mail >= 0;
    from = (const uint4*)(mailed ? mailbox + vector.mail : vector.data) + own;
    UNROLL for (int i = 0; i < N; i++) fetch(i, own + i * WORKERS < size / 8);
  }
  INLINE void fetch(int i, bool wanted) {
    uint4& x = values[i];
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0;"
                 "@p ld.relaxed.gpu.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
                 : "l"(from + i * WORKERS), "r"(int(wanted)) : "memory");
  }
  // Fetches again what had not arrived.
  INLINE void complete() {
    NO_UNROLL for (bool again = mailed; again; again = __any_sync(~0u, again)) {
      bool missing[N];
      UNROLL for (int i = 0; i < N; i++)
        missing[i] = max(max(values[i].x, values[i].y), max(values[i].z, values[i].w)) == EMPTY;
      again = false;
      UNROLL for (int i = 0; i < N; i++) fetch(i, missing[i]), again |= missing[i];
    }
  }
};

INLINE u32& word(uint4& x, int i) { return ((u32*)&x)[i]; }

// FP4's inputs fill whole slices for each expert. Of a step's 16 chunks, a lane takes one pair each.
INLINE void place_for_fp4(uint4* x, int chunk, uint4 features) {
  UNROLL for (int i = 0; i < 4; i++)
    ((u32*)x)[chunk / 16 * 64 + i * 16 + chunk % 16] = word(features, i);
}

INLINE void read_plain(const Link& link, const Half* mailbox, uint4* x) {
  u32 filled = link.row_inputs() / 8, padding = -filled % 32;  // In chunks.
  if (link.is_fp4() && threadIdx.x % 32 < padding)
    NO_UNROLL for (int place = threadIdx.x / 32; place < link.places(); place += WARPS)
      place_for_fp4(x, place * (filled + padding) + filled + threadIdx.x % 32, {});
  NO_UNROLL for (int first = 0; first < link.inputs / 8; first += 8 * WORKERS) {
    Chunks<8> chunks(link.x, mailbox, first, link.inputs);
    chunks.complete();
    UNROLL for (int i = 0; i < 8; i++)
      if (int chunk = first + i * WORKERS + threadIdx.x; chunk < link.inputs / 8) {
        if (link.is_fp4()) place_for_fp4(x, chunk + chunk / filled * padding, chunks.values[i]);
        else x[chunk] = chunks.values[i];
      }
  }
}

// They follow the features.
INLINE void fetch_gamma(const Link& link, uint4* x) {
  NO_UNROLL for (int chunk = threadIdx.x; chunk < link.inputs / 8; chunk += WORKERS)
    cp_async<16>(smem_addr(x + link.inputs / 8 + chunk), link.gamma + 8 * chunk);
}

// Every block works out the whole norm, and the first few write a part of its results each.
INLINE void read_normalized(const Link& link, Half* mailbox, uint4* x) {
  __shared__ float squares[WARPS];
  float total = 0;
  bool scales = link.scaling == SUM || link.scaling == NORMED;
  u32 factor = scales ? __ldcg(link.factor.data) * 0x10001u : 0;
  NO_UNROLL for (int first = 0; first < link.inputs / 8; first += 2 * WORKERS) {
    Chunks<2> sum(link.x, mailbox, first, link.resident ? 0 : link.inputs);
    Chunks<2> residual(link.residual, mailbox, first, link.residual.data ? link.inputs : 0);
    residual.complete(), sum.complete();
    UNROLL for (int i = 0; i < 2; i++) {
      int chunk = first + i * WORKERS + threadIdx.x;
      if (link.resident && chunk < link.inputs / 8) sum.values[i] = x[chunk];
      UNROLL for (int j = 0; j < 4; j++) {
        u32& pair = word(sum.values[i], j);
        asm("add.rn." TYPE "x2 %0, %0, %1;" : "+r"(pair) : "r"(word(residual.values[i], j)));
        total += unpack(pair).x * unpack(pair).x + unpack(pair).y * unpack(pair).y;
      }
      if (chunk < link.inputs / 8) x[chunk] = sum.values[i];
    }
  }
  UNROLL for (int j = 1; j < 32; j *= 2) total += __shfl_xor_sync(~0u, total, j);
  squares[threadIdx.x / 32] = total;
  asm volatile("cp.async.wait_all;" ::: "memory");
  bar_sync(1, WORKERS);
  total = 0;
  UNROLL for (float part : squares) total += part;
  float scale = rsqrtf(total / link.inputs + link.eps);
  NO_UNROLL for (int chunk = threadIdx.x; chunk < link.inputs / 8; chunk += WORKERS) {
    uint4 sum = x[chunk], normed = x[link.inputs / 8 + chunk];
    UNROLL for (int j = 0; j < 4; j++) {
      float2 value = unpack(word(sum, j)), gamma = unpack(word(normed, j));
      word(normed, j) = pack(value.x * (scale * gamma.x), value.y * (scale * gamma.y));
    }
    x[chunk] = normed;
    if (chunk / 32 != blockIdx.x) continue;
    put(link.sum, mailbox, chunk, sum), put(link.normed, mailbox, chunk, normed);
    if (!scales) continue;
    uint4 scaled = link.scaling == SUM ? sum : normed;
    UNROLL for (int j = 0; j < 4; j++)
      asm("mul.rn." TYPE "x2 %0, %0, %1;" : "+r"(word(scaled, j)) : "r"(factor));
    put(link.scaled, mailbox, chunk, scaled);
  }
}

// A link on 4-bit weights has whole warps of chunks.
INLINE void add_up_groups(const Link& link, const uint4* x) {
  _Pragma("unroll 2") for (int chunk = threadIdx.x; chunk < link.inputs / 8; chunk += WORKERS) {
    uint4 features = x[chunk];
    float sum = 0;
    UNROLL for (int j = 0; j < 4; j++)
      sum += unpack(word(features, j)).x + unpack(word(features, j)).y;
    UNROLL for (int j = 1; j < GROUP / 8; j *= 2) sum += __shfl_xor_sync(~0u, sum, j);
    group_sums[chunk / (GROUP / 8)] = sum;
  }
}
