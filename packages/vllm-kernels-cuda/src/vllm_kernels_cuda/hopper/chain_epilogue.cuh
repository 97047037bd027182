// The end of a link of `chain.cu`. A thread adds up the warps' sums for two outputs, of one expert.

struct Epilogue {
  int own, place;  // The first of the two among the block's, and the expert among those chosen.
  bool present;
  uint2 bias = {};  // Of the gate, or the only rows, and then of the up projection's.
  float2 row_scales[2] = {{1, 1}, {1, 1}};
  u32 addend = 0, gate = 0;

  // Starts to fetch what it will need.
  INLINE Epilogue(const Link& link, RowRange range, const Half* mailbox) {
    bool by_expert = link.is(EXPERTS_DOWN);
    own = 2 * (by_expert ? threadIdx.x / PLACES : threadIdx.x);
    place = by_expert ? threadIdx.x % PLACES : 0;
    present = range.first + own < range.end && place < link.places();
    if (!present) return;
    int row = stored_row(link, place, range.first + own), up = row + link.up_offset();
    if (link.bias) bias = {*(const u32*)(link.bias + row), *(const u32*)(link.bias + up)};
    if (by_expert && link.residual.data)
      addend = peek(link.residual, mailbox, (range.first + own) / 2);
    if (EXPERTS && link.scaling == OUT_BY_SIGMOID) gate = peek(link.factor, mailbox, 0);
    if (link.is_fp4())
      UNROLL for (int i = 0; i < 2; i++)
        row_scales[i] = *(const float2*)(link.row_scales + (i ? up : row));
  }

  INLINE float2 total(const float* sums, int kind) {
    const float4* parts = (const float4*)(sums + kind * UNIT * WARPS);
    float4 a = parts[0], b = parts[1], c = parts[2], d = parts[3];
    float2 added = unpack(kind ? bias.y : bias.x), scale = row_scales[kind];
    return {(a.x + a.y + (a.z + a.w) + (b.x + b.y + (b.z + b.w))) * scale.x + added.x,
            (c.x + c.y + (c.z + c.w) + (d.x + d.y + (d.z + d.w))) * scale.y + added.y};
  }

  INLINE void run(const Link& link, RowRange range, const float* sums, Half* mailbox) {
    int pair = (range.first + own) / 2, row = own + (range.stride == UNIT) * (own / UNIT * UNIT);
    sums += (place / 2 * 2 * (range.end - range.first) + place % 2 * UNIT + row) * WARPS;
    float2 x = present ? total(sums, 0) : float2{};
    if (link.is(EXPERTS_DOWN)) {
      if (present) x = {x.x * topk_weights[place], x.y * topk_weights[place]};
      UNROLL for (int i = 1; i < PLACES; i *= 2)
        x = {x.x + __shfl_xor_sync(~0u, x.x, i), x.y + __shfl_xor_sync(~0u, x.y, i)};
    }
    if (!present || place) return;
    if (link.is(ROUTER)) {
      put(link.out, mailbox, 2 * pair, __float_as_uint(x.x));
      return put(link.out, mailbox, 2 * pair + 1, __float_as_uint(x.y));
    }
    if (link.is(EXPERTS_DOWN) && link.residual.data) {
      float2 added = complete(addend, link.residual, mailbox, pair);
      x = {x.x + added.x, x.y + added.y};
    }
    x = {activate(x.x, link.activation), activate(x.y, link.activation)};
    if (link.gated) {
      float2 up = total(sums, 1);
      x = {x.x * multiplier(up.x, link.activation), x.y * multiplier(up.y, link.activation)};
    }
    put(link.out, mailbox, pair, pack(x.x, x.y));
    if (EXPERTS && link.scaling == OUT_BY_SIGMOID) {
      float share = 1 / (1 + expf(-complete(gate, link.factor, mailbox, 0).x));
      put(link.scaled, mailbox, pair, pack(x.x * share, x.y * share));
    }
  }
};
