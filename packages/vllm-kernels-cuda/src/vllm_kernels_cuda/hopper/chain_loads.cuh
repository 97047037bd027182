// The two warps of `chain.cu` that keep the memory busy. Both go through the stages in order.

// In stages. More in flight would delay the workers' own loads, and more ahead would be evicted.
constexpr int IN_FLIGHT = 2, MOST_AHEAD = 10;

// Twice the stages that the loader has begun, plus one while it waits for room in the ring.
__shared__ volatile int progress;

template <class Visit> INLINE void each_tile(const Arguments& a, Visit visit) {
  ROLLED for (int i = 0; i < a.count; i++) {
    Share share = shares[i];
    int second = share.stride == UNIT ? links[i].outputs : UNIT;
    ROLLED for (int row = share.first; row < share.end; row += share.stride) {
      bool whole = share.stride == UNIT || row + UNIT < share.end;
      visit(i, row, whole ? row + second : row, share.slices);  // A row twice is one unit.
    }
  }
}

INLINE void load(const Arguments& a, u32 ring) {
  int lane = threadIdx.x % 32, begun = 0;
  u64 policy = cache_policy(true);
  Turn turn, oldest;
  each_tile(a, [&](int i, int first, int second, int slices) {
    const u32 *scales = links[i].scales, *offsets = links[i].offsets;
    int words = links[i].scale_words, lines[4];
    UNROLL for (int j = 0; j < 4; j++)
      lines[j] = ((j < 2 ? first : second) + j % 2 * 4 + lane / 8 >> links[i].scale_shift) * words;
    ROLLED for (int slice = 0; slice < slices; slice += WARPS, turn.advance(a.stages)) {
      if (begun >= IN_FLIGHT) full[oldest.stage].wait(oldest.parity), oldest.advance(a.stages);
      progress = 2 * begun + 1;
      empty[turn.stage].wait(turn.parity ^ 1);
      progress = 2 * ++begun;
      u32 stage = ring + turn.stage * STAGE_BYTES;
      Barrier& landed = full[turn.stage];
      if (scales) {
        int word = min(slice + lane % 8, words - 1);
        UNROLL for (int j = 0; j < 4; j++) {
          u32 to = stage + 2 * UNIT_BYTES + (32 * j + lane) * 4;
          copy<4>(to, scales + (lines[j] + word));
          if (offsets) copy<4>(to + 512, offsets + (lines[j] + word));
        }
        landed.expect_copies();
        __syncwarp();
      }
      if (elected()) {
        landed.expect(first == second ? UNIT_BYTES : 2 * UNIT_BYTES);
        load_box(stage, a.weights[i], slice, first, 0, landed, policy);
        if (first != second)
          load_box(stage + UNIT_BYTES, a.weights[i], slice, second, 0, landed, policy);
      }
    }
  });
}

// Takes over when the ring is full, and stays ahead of the loader until that catches up. One thread
// calls this.
INLINE void prefetch_ahead(const Arguments& a) {
  int own = 0;
  u32 due = clock();
  each_tile(a, [&](int i, int first, int second, int slices) {
    ROLLED for (int slice = 0; slice < slices; slice += WARPS, own++)
      ROLLED for (;; __nanosleep(40)) {
        int seen = progress;
        u32 now = clock();
        if (seen / 2 > own) {
          due = now + a.pace;
          break;
        }
        if (seen == 2 * own || own - seen / 2 >= MOST_AHEAD || int(now - due) < 0) continue;
        prefetch_box(a.weights[i], slice, first, 0);
        if (first != second) prefetch_box(a.weights[i], slice, second, 0);
        due = now + (first == second ? a.pace / 2 : a.pace);
        break;
      }
  });
}
