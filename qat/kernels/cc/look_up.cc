#include "look_up.h"

namespace qat {

Extent LookUp(const uint8_t* codes, int64_t size, const float* results, const Output& output,
              const Workers& workers) {
  uint8_t table[kCodes];
  const Output to_table = {{table, nullptr, output.activation.grid}, {}, output.bounds};
  Quantize(results, kCodes, to_table, Workers());
  const Chunks chunks(size, 1);
  std::vector<CodeRange> seen(chunks.count());
  chunks.For(workers, [&](Chunk chunk) {
    seen[chunk.index] = Simd::Get().Translate(codes + chunk.begin, chunk.size, table,
                                              output.activation.codes + chunk.begin);
  });
  CodeRange all;
  for (const CodeRange& one : seen)
    all = {std::min(all.low, one.low), std::max(all.high, one.high)};
  return Quantize(results + all.low, std::max(all.high - all.low + 1, 0), to_table, Workers());
}

void LookUpGradient(const uint8_t* codes, int64_t size, const float* slopes, Reals dy, Reals out,
                    const Workers& workers) {
  Chunks(size, 1).For(workers, [&](Chunk chunk) {
    Simd::Get().MultiplyBySlopes(dy + chunk.begin, codes ? codes + chunk.begin : nullptr,
                                 codes ? slopes : slopes + chunk.begin, chunk.size,
                                 out + chunk.begin);
  });
}

}  // namespace qat
