// The warp of `chain.cu` that chooses a token's experts. Every block works out the same choice.

__shared__ Barrier scored, chosen;  // The block is past the router's link, and the choice is made.
__shared__ int ids[PLACES];
__shared__ float topk_weights[PLACES];

// Where an output's weights are, among those of all experts.
INLINE int stored_row(const Link& link, int place, int output) {
  if (link.is(EXPERTS_DOWN)) return ids[place] * link.outputs + output;
  if (!link.is(EXPERTS_UP)) return output;
  return ids[u32(output) / link.inner] * link.inner * (1 + link.gated) + u32(output) % link.inner;
}

// As integers, floats keep their order, NaN gets one too, and a warp reduces them at once.
INLINE int as_ordered(int bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); }

INLINE float warp_sum(float x) {
  UNROLL for (int i = 1; i < 32; i *= 2) x += __shfl_xor_sync(~0u, x, i);
  return x;
}

#if EXPERTS
constexpr int OWN = (EXPERTS + 31) / 32, TAKEN = 0x80000000;  // A lane's experts lie in a row.

INLINE void read_logits(const Link& link, const Half* mailbox, float (&logits)[OWN]) {
  const u32* words = (const u32*)(mailbox + link.out.mail);
  NO_UNROLL for (bool again = true; __any_sync(~0u, again);) {
    u32 bits[OWN];
    UNROLL for (int i = 0; i < OWN; i++)
      bits[i] = load_relaxed(words + min(int(threadIdx.x % 32) * OWN + i, EXPERTS - 1));
    again = false;
    UNROLL for (int i = 0; i < OWN; i++)
      logits[i] = __uint_as_float(bits[i]), again |= bits[i] == EMPTY;
  }
}

INLINE void route(const Arguments& a) {
  if (!a.ids) return;
  int lane = threadIdx.x % 32, keys[OWN], top = TAKEN;
  float scores[OWN], shifts[OWN], biases[OWN], factors[OWN], sum = 0;
  UNROLL for (int i = 0; i < OWN; i++) {
    int expert = min(lane * OWN + i, EXPERTS - 1);
    shifts[i] = a.logit_bias ? a.logit_bias[expert] : 0;
    biases[i] = a.choice_bias ? a.choice_bias[expert] : 0;
    factors[i] = a.expert_scales ? a.expert_scales[expert] : 1;
  }
  scored.wait(0);
  read_logits(links[a.router_link], a.mailboxes + launch % 2 * MAILBOX, scores);
  UNROLL for (int i = 0; i < OWN; i++)
    top = max(top, as_ordered(__float_as_int(scores[i] += shifts[i])));
  float highest = SIGMOID ? 0 : __int_as_float(as_ordered(__reduce_max_sync(~0u, top)));
  UNROLL for (int i = 0; i < OWN; i++) {
    scores[i] = SIGMOID ? 1 / (1 + expf(-scores[i])) : expf(scores[i] - highest);
    if (lane * OWN + i < EXPERTS) sum += scores[i];
  }
  if (!SIGMOID) sum = warp_sum(sum);
  UNROLL for (int i = 0; i < OWN; i++) {
    if (!SIGMOID) scores[i] /= sum;
    keys[i] = max(as_ordered(__float_as_int(scores[i] + biases[i])), TAKEN + 1);
    if (lane * OWN + i >= EXPERTS) keys[i] = TAKEN;
  }
  float total = 1e-20f;  // This lane's part of the chosen scores.
  NO_UNROLL for (int place = 0; place < TOP_K; place++) {
    int best = keys[0], which = 0;
    float score = scores[0], factor = factors[0];
    UNROLL for (int i = 1; i < OWN; i++)
      if (keys[i] > best) best = keys[i], which = i, score = scores[i], factor = factors[i];
    u32 holders = __ballot_sync(~0u, best == __reduce_max_sync(~0u, best));
    bool wins = (holders & -holders) == 1u << lane;
    if (wins) ids[place] = lane * OWN + which, topk_weights[place] = score * factor, total += score;
    UNROLL for (int i = 0; i < OWN; i++)
      if (wins && i == which) keys[i] = TAKEN;
  }
  float scale = NORMALIZE ? ROUTED_SCALE / warp_sum(total) : ROUTED_SCALE;
  __syncwarp();
  if (lane < TOP_K) topk_weights[lane] *= scale;
  __syncwarp();
  if (lane == 0) chosen.arrive();
  if (lane < TOP_K && blockIdx.x == 0)
    a.ids[lane] = ids[lane], a.topk_weights[lane] = topk_weights[lane];
}
#else
INLINE void route(const Arguments&) {}
#endif
