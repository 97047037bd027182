// The two warps of `chain.cu` that keep the memory busy. Both go through the stages in order.

constexpr int MAX_AHEAD = EXPERTS ? 14 : 10;  // In stages. More would be evicted.

// Twice the stages that the loader has begun, plus one while it waits for room in the ring.
__shared__ volatile int progress;

// A row twice is one unit.
template <class Visit> INLINE void each_tile(const Arguments& a, Visit visit) {
  NO_UNROLL for (int i = 0; i < a.count; i++) {
    RowRange range = ranges[i];
    const Link& link = links[i];
    int up_offset = link.up_offset();
    if (link.has_experts()) chosen.wait(0);
    NO_UNROLL for (int place = 0; place < link.places(); place += 2)
      NO_UNROLL for (int row = range.first; row < range.end; row += range.stride) {
        int first = stored_row(link, place, row), second = first + up_offset;
        if (link.is(EXPERTS_DOWN)) second = stored_row(link, min(place + 1, TOP_K - 1), row);
        else if (!up_offset && row + UNIT < range.end) second = stored_row(link, 0, row + UNIT);
        visit(i, first, second, range.slices);
      }
  }
}

INLINE void load(const Arguments& a, u32 ring) {
  int lane = threadIdx.x % 32, begun = 0, arrived = 0;
  u64 policy = cache_policy(true);
  PipelineState pipe, oldest;
  each_tile(a, [&](int i, int first, int second, int slices) {
    const u32 *scales = links[i].scales, *offsets = links[i].offsets;
    int in_flight = links[i].in_flight;
    int words = links[i].scale_words, fp4 = links[i].is_fp4(), lines[4];
    UNROLL for (int j = 0; j < 4; j++)
      lines[j] = ((j < 2 ? first : second) + j % 2 * 4 + lane / 8 >> links[i].scale_shift) * words;
    NO_UNROLL for (int slice = 0; slice < slices; slice += WARPS, pipe.advance(a.stages)) {
      NO_UNROLL for (; begun - arrived >= in_flight; arrived++, oldest.advance(a.stages))
        full[oldest.stage].wait(oldest.parity);
      progress = 2 * begun + 1;
      empty[pipe.stage].wait(pipe.parity ^ 1);
      progress = 2 * ++begun;
      u32 stage = ring + pipe.stage * STAGE_BYTES;
      Barrier& landed = full[pipe.stage];
      if (scales) {
        int word = min(slice + lane % 8 << fp4, words - 1), next = min(word + fp4, words - 1);
        UNROLL for (int j = 0; j < 4; j++) {
          u32 to = stage + 2 * UNIT_BYTES + (32 * j + lane) * 4;
          cp_async<4>(to, scales + (lines[j] + word));
          if (offsets) cp_async<4>(to + 512, offsets + (lines[j] + next));
        }
        landed.expect_cp_async();
        __syncwarp();
      }
      if (elect_one()) {
        landed.expect_tx(first == second ? UNIT_BYTES : 2 * UNIT_BYTES);
        tma_load(stage, a.weights[i], slice, first, 0, landed, policy);
        if (first != second)
          tma_load(stage + UNIT_BYTES, a.weights[i], slice, second, 0, landed, policy);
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
    NO_UNROLL for (int slice = 0; slice < slices; slice += WARPS, own++)
      NO_UNROLL for (;; __nanosleep(40)) {
        int seen = progress;
        u32 now = clock();
        if (seen / 2 > own) {
          due = now + a.pace;
          break;
        }
        if (seen == 2 * own || own - seen / 2 >= MAX_AHEAD || int(now - due) < 0) continue;
        tma_prefetch(a.weights[i], slice, first, 0);
        if (first != second) tma_prefetch(a.weights[i], slice, second, 0);
        due = now + (first == second ? a.pace / 2 : a.pace);
        break;
      }
  });
}
