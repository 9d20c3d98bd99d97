#include "look_up.h"

namespace qat {

Extent LookUp(const uint8_t* codes, int64_t size, const float* results, const Output& output,
              const Workers& workers) {
  uint8_t table[kCodes], errors[kCodes];
  const Output to_table = {{table, nullptr, output.activation.grid},
                           {},
                           output.bounds,
                           reinterpret_cast<int8_t*>(errors)};
  Quantize(results, kCodes, to_table, Workers());
  const Chunks chunks(size, 1);
  std::vector<CodeRange> seen(chunks.count());
  chunks.For(workers, [&](Chunk chunk) {
    seen[chunk.index] = Simd::Get().Translate(codes + chunk.begin, chunk.size, table,
                                              output.activation.codes + chunk.begin);
    if (!output.errors) return;
    Simd::Get().Translate(codes + chunk.begin, chunk.size, errors,
                          reinterpret_cast<uint8_t*>(output.errors + chunk.begin));
  });
  CodeRange all;
  for (const CodeRange& one : seen)
    all = {std::min(all.low, one.low), std::max(all.high, one.high)};
  return Quantize(results + all.low, std::max(all.high - all.low + 1, 0), to_table, Workers());
}

void LookUpGradient(const uint8_t* codes, int64_t size, const float* slopes, Reals dy, Reals out,
                    const Workers& workers) {
  constexpr int64_t kBlock = 2048;
  Chunks(size, 1, kBlock).For(workers, [&](Chunk chunk) {
    alignas(64) float found[kBlock];
    if (codes) {
      // A gather instruction is slower than this on many CPUs.
      const uint8_t* from = codes + chunk.begin;
#pragma GCC unroll 8
      for (int64_t i = 0; i < chunk.size; ++i) found[i] = slopes[from[i]];
    }
    Simd::Get().MultiplyBySlopes(dy + chunk.begin, codes ? found : slopes + chunk.begin, chunk.size,
                                 out + chunk.begin);
  });
}

}  // namespace qat
