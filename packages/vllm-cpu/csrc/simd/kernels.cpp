// Compiled once for each instruction set, with ISA as its name.

#include "attention.h"
#include "codebooks.h"
#include "convolution.h"
#include "delta.h"
#include "integers.h"
#include "linear.h"
#include "lora.h"
#include "rows.h"
#include "sampling.h"
#include "ssd.h"

namespace vllm::ISA {

template <class T>
constexpr Kernels kTable{
    .depth = Dot<T>::kDepth,
    .to_float = to_float<T>,
    .from_float = from_float<T>,
    .scale = scale<T>,
    .add_scaled = add_scaled<T>,
    .dot = dot<T>,
    .linear = linear<T>,
    .quantize_inputs = quantize_inputs,
    .integer_linear = integer_linear<T>,
    .decode_codes = decode_codes<T>,
    .codebook_linear = codebook_linear<T>,
    .lora_matmul = lora_matmul<T>,
    .activate = activate<T>,
    .norm = norm<T>,
    .multiply = multiply<T>,
    .gated_norm = gated_norm<T>,
    .convolve = convolve<T>,
    .delta_rule = delta_rule<T>,
    .ssd = ssd<T>,
    .store = store_heads<T>,
    .attend_chunk = attend_chunk<T>,
    .merge = merge,
    .finish = finish<T>,
    .sample = sample<T>,
    .cutoff = cutoff<T>,
    .log_sum_exp = log_sum_exp<T>,
    .rank = rank<T>,
};

const Kernels kernels[3] = {kTable<float>, kTable<F16>, kTable<BF16>};

}  // namespace vllm::ISA
