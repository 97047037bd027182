// Where each request's recurrent state comes from and goes, as StateLayout says.
#pragma once

#include "array.h"

namespace vllm {

// A step's spans. Their contents change between runs of a call.
class Spans {
 public:
  // `words` is flat, and `count` says how many of its spans are real.
  Spans(Array words, Array count, Size tokens, Size slots)
      : words_(words), count_(count), tokens_(tokens), slots_(slots) {
    words.expect("The spans", Type::i32, {kAny});
    count.expect("The count of spans", Type::i32, {1});
  }

  // A checked copy. They are in the order of their tokens, and padding follows them.
  std::vector<Span> read() const {
    std::vector<Span> spans(count_.indices("The count of spans", 0, words_.columns() / 6 + 1)[0]);
    const std::int32_t* word = words_.as<std::int32_t>();
    Size end = 0;
    for (Span& span : spans) {
      span = {word[0], word[1], word[2], word[3], word[4], word[5]};
      word += 6;
      check_index("A span's first token", span.token, end, tokens_ + 1);
      check_index("A span's count", span.count, 0, tokens_ - span.token + 1);
      check_index("A span's mark", span.mark, 0, span.count + 1);
      for (Size slot : {span.slot, span.source, span.snapshot}) {
        check_index("A state's slot", slot, 0, slots_);
      }
      end = span.token + span.count;
    }
    return spans;
  }

 private:
  Array words_, count_;
  Size tokens_, slots_;
};

// Zeroes the rows of `out` that follow the last span.
inline void clear_padding(const Array& out, const std::vector<Span>& spans) {
  const Size end = spans.empty() ? 0 : spans.back().token + spans.back().count;
  std::fill(out.row(end), out.row(out.shape[0]), 0);
}

}  // namespace vllm
