// Compiled once for each instruction set, with ISA as its name.

#include "attention.h"
#include "factors.h"
#include "integers.h"
#include "linear.h"
#include "rows.h"
#include "sampling.h"

namespace vllm::ISA {

template <class T>
constexpr Kernels kTable{
    .depth = Dot<T>::kDepth,
    .widen = widen<T>,
    .narrow = narrow<T>,
    .scale = scale<T>,
    .add_scaled = add_scaled<T>,
    .dot = dot<T>,
    .linear = linear<T>,
    .round_inputs = round_inputs,
    .integer_linear = integer_linear<T>,
    .add_product = add_product<T>,
    .activate = activate<T>,
    .norm = norm<T>,
    .store = store_heads<T>,
    .summarize = summarize<T>,
    .merge = merge,
    .finish = finish<T>,
    .sample = sample<T>,
    .cutoff = cutoff<T>,
    .log_sum_exp = log_sum_exp<T>,
    .rank = rank<T>,
};

const Kernels kernels[3] = {kTable<float>, kTable<F16>, kTable<BF16>};

}  // namespace vllm::ISA
