// A kernel is told its activation by one of these names.

enum Activation { none, silu, relu, gelu, gelu_tanh, relu2, clamped_swiglu, limited_swiglu };

constexpr float SWIGLU_LIMIT = 7, SILU_LIMIT = 10;

// x * Phi(x), where a polynomial gives the logarithm of Phi(-|x|). A GEMM's tensor cores wait for
// its activation, and this has far fewer instructions than `erff`.
INLINE float gelu_by(float x, float c1, float c2, float c3, float c4, float c5) {
  float a = fabsf(x);
  return fmaxf(x, 0) - a * exp2f(((((c5 * a + c4) * a + c3) * a + c2) * a + c1) * a - 1);
}

INLINE float activate(float x, int activation) {
  switch (activation) {
    case silu: return x / (1 + expf(-x));
    case relu: return fmaxf(x, 0);
    case gelu:  // A minimax fit, to within 1e-6. The next is to within 7e-6.
      return gelu_by(x, -1.1510702f, -0.45936818f, -0.052388065f, 0.0073006797f, -0.0005028708f);
    case gelu_tanh:
      return gelu_by(x, -1.1508577f, -0.45995983f, -0.052083285f, 0.010491926f, -0.0022161788f);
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
