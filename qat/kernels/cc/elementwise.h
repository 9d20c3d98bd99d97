// The ops without weights: rounding to a grid, reading back, and adding.
#ifndef QAT_KERNELS_CC_ELEMENTWISE_H_
#define QAT_KERNELS_CC_ELEMENTWISE_H_

#include <vector>

#include "simd.h"
#include "workers.h"

namespace qat {

// The activation function, as bounds on real values.
struct Bounds {
  float low, high;
};

// Where an op writes its activation, and what its gradient will need.
struct Output {
  Activation activation;
  Reals saved;
  Bounds bounds;
  int8_t* errors = nullptr;  // Only for a range that is being learned.

  // Runs the epilogue on one chunk of accumulators.
  Extent Finish(Chunk chunk, const float* accumulators, const Epilogue& epilogue) const {
    return Simd::Get().Finish(accumulators, chunk.size, epilogue, activation + chunk.begin,
                              saved + chunk.begin, errors ? errors + chunk.begin : nullptr);
  }
  float low_in_steps() const { return bounds.low / activation.grid.scale; }
  float high_in_steps() const { return bounds.high / activation.grid.scale; }
};

// Epilogues that treat all channels alike.
Epilogue Scaling(float gain, const Output&);
EpilogueGradient Unchanged();

Extent Union(const std::vector<Extent>& extents);

Extent Quantize(const float* values, int64_t size, const Output&, const Workers&);
// Rounds to the 8-bit grid that just holds these values, and returns that grid.
Grid Compact(const float* values, int64_t size, uint8_t* codes, const Workers&);
Extent Add(Activation a, Activation b, int64_t size, const Output&, const Workers&);
void Dequantize(Activation, int64_t size, float* values, const Workers&);

// The gradient of Quantize and of Add: dy where the output was not clipped, otherwise 0.
void PassGradient(Reals dy, Reals saved, int64_t size, Reals out, const Workers&);

RangeSums SumByError(Reals dy, const int8_t* errors, int64_t size, const Workers&);

}  // namespace qat

#endif  // QAT_KERNELS_CC_ELEMENTWISE_H_
