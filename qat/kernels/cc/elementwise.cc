#include "elementwise.h"

#include <cmath>

#include "memory.h"

namespace qat {
namespace {

// The twin of qat.kernels.arithmetic.added, which explains the fixed-point form.
SumRatios Ratios(Grid a, Grid b, Grid out) {
  SumRatios ratios = {a.scale / out.scale, b.scale / out.scale};
  const float largest = std::max(ratios.a_ratio, ratios.b_ratio);
  const bool finite = std::isfinite(ratios.a_ratio + ratios.b_ratio);
  if (out.active && finite && largest >= 0x1p-10f && largest < 0x1p8f) {
    ratios.shift = 20 - std::ilogb(largest);
    ratios.a_multiplier = std::lrint(std::ldexp(ratios.a_ratio, ratios.shift));
    ratios.b_multiplier = std::lrint(std::ldexp(ratios.b_ratio, ratios.shift));
  }
  return ratios;
}

}  // namespace

Epilogue Scaling(float gain, const Output& output) {
  const PerChannel zero(0.0f);
  return {PerChannel(1.0f),      zero, PerChannel(gain), zero, zero, zero, output.low_in_steps(),
          output.high_in_steps()};
}

EpilogueGradient Unchanged() { return {PerChannel(1.0f), PerChannel(0.0f), PerChannel(0.0f)}; }

Extent Union(const std::vector<Extent>& extents) {
  Extent all;
  for (const Extent& one : extents) {
    all = {std::min(all.low, one.low), std::max(all.high, one.high), all.finite && one.finite};
  }
  return all;
}

Extent Quantize(const float* values, int64_t size, const Output& output, const Workers& workers) {
  const Epilogue epilogue = Scaling(1 / output.activation.grid.scale, output);
  const Chunks chunks(size, 1);
  std::vector<Extent> extents(chunks.count());
  chunks.For(workers, [&](Chunk chunk) {
    extents[chunk.index] = output.Finish(chunk, values + chunk.begin, epilogue);
  });
  return Union(extents);
}

Grid Compact(const float* values, int64_t size, uint8_t* codes, const Workers& workers) {
  Output output = {{codes, nullptr, {1, 0, 255, 1}}, {}, {-INFINITY, INFINITY}};
  const Extent extent = Quantize(values, size, output, workers);
  Grid& grid = output.activation.grid;
  if (!extent.finite) return {NAN, 0, 255, 1};
  grid.scale = std::max(extent.high / 255 - extent.low / 255, 1e-30f);
  grid.zero_point = std::nearbyint(-extent.low / grid.scale);
  Quantize(values, size, output, workers);
  return grid;
}

Extent Add(Activation a, Activation b, int64_t size, const Output& output, const Workers& workers) {
  constexpr int64_t kBlock = 4096;  // The sums stay in L1.
  const SumRatios ratios = Ratios(a.grid, b.grid, output.activation.grid);
  const Epilogue epilogue = Scaling(1, output);
  const Chunks chunks(size, 1, kBlock);
  std::vector<Extent> extents(chunks.count());
  chunks.For(workers, [&](Chunk chunk) {
    alignas(64) float sums[kBlock];
    Simd::Get().Sum(a + chunk.begin, b + chunk.begin, chunk.size, ratios, sums);
    extents[chunk.index] = output.Finish(chunk, sums, epilogue);
  });
  return Union(extents);
}

void Dequantize(Activation input, int64_t size, float* values, const Workers& workers) {
  Chunks(size, 1).For(workers, [&](Chunk chunk) {
    Simd::Get().Decode(input + chunk.begin, chunk.size, input.grid.scale, {values + chunk.begin});
  });
}

void PassGradient(Reals dy, Reals saved, int64_t size, Reals out, const Workers& workers) {
  const EpilogueGradient unchanged = Unchanged();
  Chunks(size, 1).For(workers, [&](Chunk chunk) {
    Simd::Get().Backpropagate(dy + chunk.begin, saved + chunk.begin, chunk.size, unchanged,
                              out + chunk.begin);
  });
}

RangeSums SumByError(Reals dy, const int8_t* errors, int64_t size, const Workers& workers) {
  const Chunks chunks(size, 1);
  std::vector<RangeSums> sums(chunks.count());
  chunks.For(workers, [&](Chunk chunk) {
    sums[chunk.index] = Simd::Get().SumByError(dy + chunk.begin, errors + chunk.begin, chunk.size);
  });
  RangeSums all;
  for (const RangeSums& one : sums) {
    all = {all.rounded + one.rounded, all.above + one.above, all.below + one.below};
  }
  return all;
}

}  // namespace qat
