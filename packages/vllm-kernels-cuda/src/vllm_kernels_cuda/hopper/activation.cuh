// A kernel is told its activation by one of these names.

enum Activation { none, silu, relu, gelu, gelu_tanh };

INLINE float activate(float x, int activation) {
  switch (activation) {
    case silu: return x / (1 + expf(-x));
    case relu: return fmaxf(x, 0);
    case gelu: return x * (0.5f + 0.5f * erff(x * 0.70710678f));
    case gelu_tanh: return x / (1 + expf(-1.59576912f * (x + 0.044715f * x * x * x)));
  }
  return x;
}
