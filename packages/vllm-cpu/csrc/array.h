// A caller's tensor, and the checks on it.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels.h"

namespace vllm {

constexpr Size kAny = -1;
// Of one axis. Kernels count along an axis in 32 bits, and a little past its end.
constexpr Size kMaxExtent = 1 << 30;

inline Size size_of(Type type) {
  return type == Type::f32 || type == Type::i32 ? 4 : type < Type::i32 ? 2 : 1;
}

// Contiguous, aligned for its type, and alive for as long as any copy of this is.
struct Array {
  std::shared_ptr<void> owner;
  char* data;
  Type type;
  int ndim;
  Size shape[4];

  Size itemsize() const { return size_of(type); }
  Size columns() const { return shape[ndim - 1]; }
  char* row(Size index) const { return data + index * columns() * itemsize(); }

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }

  // Throws unless the type and shape are these. kAny stands for any extent.
  void expect(const char* name, Type wanted, std::initializer_list<Size> extents) const;
  // Likewise for any floating type but the 8-bit ones, and rows that aren't empty.
  void expect_rows(const char* name) const;
  // A copy of int32 values, each checked to be from `low` to below `high`.
  std::vector<std::int32_t> indices(const char* name, Size low, Size high) const;
};

// A matrix whose rows are `stride` elements apart.
struct Rows : Array {
  Size stride;

  char* row(Size index) const { return data + index * stride * itemsize(); }
  StridedRows strided() const { return {data, stride}; }
};

using OptionalArray = std::optional<Array>;

inline char* data_of(const OptionalArray& array) { return array ? array->data : nullptr; }
inline Size ceil_div(Size a, Size b) { return (a + b - 1) / b; }
inline Size round_up(Size a, Size b) { return ceil_div(a, b) * b; }

void require(bool holds, const char* message);
void check_index(const char* name, Size index, Size low, Size high);

// Uninitialized memory that starts on a cache line.
template <class T>
class Scratch {
 public:
  explicit Scratch(Size count) : memory_(new char[count * sizeof(T) + 63]) {}
  T* get() const {
    return reinterpret_cast<T*>((reinterpret_cast<std::uintptr_t>(memory_.get()) + 63) & ~63ull);
  }

 private:
  std::unique_ptr<char[]> memory_;
};

}  // namespace vllm
