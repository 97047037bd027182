// A kernel is told its activation by one of these names.

enum Activation { none, silu, relu, gelu, gelu_tanh, relu2, clamped_swiglu, limited_swiglu };

constexpr float SWIGLU_LIMIT = 7, SILU_LIMIT = 10;

INLINE float activate(float x, int activation) {
  switch (activation) {
    case silu: return x / (1 + expf(-x));
    case relu: return fmaxf(x, 0);
    case gelu: return x * (0.5f + 0.5f * erff(x * 0.70710678f));
    case gelu_tanh: return x / (1 + expf(-1.59576912f * (x + 0.044715f * x * x * x)));
    case relu2: return x < 0 ? 0 : x * x;
    case clamped_swiglu: x = x > SWIGLU_LIMIT ? SWIGLU_LIMIT : x; return x / (1 + expf(-1.702f * x));
    case limited_swiglu: x = x > SILU_LIMIT ? SILU_LIMIT : x; return x / (1 + expf(-x));
  }
  return x;
}

// What a gated activation multiplies the activated gate by.
INLINE float multiplier(float up, int activation) {
  if (activation == limited_swiglu) return fabsf(up) > SILU_LIMIT ? copysignf(SILU_LIMIT, up) : up;
  if (activation != clamped_swiglu) return up;
  return (fabsf(up) > SWIGLU_LIMIT ? copysignf(SWIGLU_LIMIT, up) : up) + 1;
}
