// The single-threaded vector loops, compiled once for each instruction set.
// Arrays are flat and channels-last, start at channel 0, and need no alignment.
#ifndef QAT_KERNELS_CC_SIMD_H_
#define QAT_KERNELS_CC_SIMD_H_

#include <cstdint>

#include "tensors.h"

namespace qat {

// Turns an accumulator a into an output t, in units of the output's scale:
//   t = clamp((a * sign + shift) * gain + offset, low, high)
// and into batch norm's normalised value, (a - center) * inverse_deviation.
struct Epilogue {
  PerChannel sign, shift, gain, offset, center, inverse_deviation;
  float low, high;
};

// The extremes of t before rounding, widened to include 0.
struct Extent {
  float low = 0, high = 0;
  bool finite = true;
};

// Turns the output's gradient dy into the accumulator's: dy * gain - shift - normalised * slope.
struct EpilogueGradient {
  PerChannel gain, shift, slope;
};

// a * a_ratio + b * b_ratio. Given a shift, the sum lies on the side of a rounding tie on which
// (a * a_multiplier + b * b_multiplier) / 2^shift, rounded half up, falls.
struct SumRatios {
  float a_ratio, b_ratio;
  int32_t a_multiplier = 0, b_multiplier = 0, shift = 0;
};

// One kernel position of a depthwise convolution, for a row of pixels.
struct Tap {
  const float* pixels;
  float* weights;
};

// A pixel at a flat offset, and a position in a pooling window. Offset -1 is a pixel of zeros.
struct Candidate {
  int64_t offset, position;
};

struct RowPair {
  float first, second;
};

struct CodeRange {
  int low = 255, high = 0;
};

// A rounding error is in 1/128 of a step, or this where the value lay above or below the grid.
constexpr float kClipped = 127;

// The sums of dy: times the rounding error in steps, where it was clipped above, and below.
struct RangeSums {
  double rounded = 0, above = 0, below = 0;
};

class Simd {
 public:
  // The best instruction set that the CPU has and QAT_MAX_ISA allows.
  static const Simd& Get();
  virtual const char* name() const = 0;

  // out = (code - zero_point) * factor, or value * factor.
  virtual void Decode(Activation in, int64_t size, float factor, Reals out) const = 0;
  virtual void Convert(Reals in, int64_t size, Reals out) const = 0;
  virtual void Accumulate(const float* in, int64_t size, float* total) const = 0;
  virtual void Multiply(const float* in, const PerChannel& factors, int64_t size,
                        float* out) const = 0;
  virtual void Sum(Activation a, Activation b, int64_t size, SumRatios, float* out) const = 0;

  // For each row of `width`: the sum of a * b, and that of a.
  virtual void SumRows(const float* a, const float* b, int64_t size, int64_t width,
                       RowPair* sums) const = 0;
  // For each row: out = in * first + second.
  virtual void ScaleRows(const float* in, int64_t size, int64_t width, const RowPair* terms,
                         Reals out) const = 0;

  // out = table[code]
  virtual CodeRange Translate(const uint8_t* codes, int64_t size, const uint8_t* table,
                              uint8_t* out) const = 0;
  virtual void MultiplyBySlopes(Reals dy, const float* slopes, int64_t size, Reals out) const = 0;

  // Sets largest[channel] to the greatest magnitude; a NaN is greater than any number.
  virtual void Magnitudes(const float* in, int64_t size, int64_t channels,
                          float* largest) const = 0;
  virtual void RoundWeights(const float* in, int64_t size, const PerChannel& inverse_step,
                            float top_code, int8_t* codes) const = 0;

  // Sets sums[channel] to the sum, and sums[channels + channel] to the sum of squares.
  virtual void Moments(const float* in, int64_t size, int64_t channels, double* sums) const = 0;
  // `saved` gets the normalised value, whose lowest bit says whether the gradient passes.
  virtual Extent Finish(const float* in, int64_t size, const Epilogue&, Activation out, Reals saved,
                        int8_t* errors) const = 0;
  virtual RangeSums SumByError(Reals dy, const int8_t* errors, int64_t size) const = 0;
  // Like Moments, for the passing dy and for that times the normalised value.
  virtual void GradientSums(Reals dy, Reals saved, int64_t size, int64_t channels,
                            double* sums) const = 0;
  virtual void Backpropagate(Reals dy, Reals saved, int64_t size, const EpilogueGradient&,
                             Reals out) const = 0;

  // For one pixel: the largest candidate, and the position of the first that has this value.
  virtual void Largest(Activation in, const Candidate*, int64_t count, int64_t channels,
                       Activation out, uint8_t* winners) const = 0;
  // For one pixel: the sum of dy over the candidates whose winner is at their position.
  virtual void SumWhereWon(Reals dy, const uint8_t* winners, const Candidate*, int64_t count,
                           int64_t channels, Reals out) const = 0;

  // The next two read up to kMaxLanes floats past each pixel and each row of weights.
  // out[p * out_stride + c] = sum over taps of pixels[p * stride + c] * weights[c]
  virtual void ApplyTaps(const Tap* taps, int64_t count, int64_t pixels, int64_t channels,
                         int64_t stride, float* out, int64_t out_stride) const = 0;
  // weights[c] += sum over p of pixels[p * stride + c] * gradient[p * channels + c], for each tap.
  // The weights' padding receives junk.
  virtual void CorrelateTaps(const Tap* taps, int64_t count, int64_t pixels, int64_t channels,
                             int64_t stride, const float* gradient) const = 0;

 protected:
  ~Simd() = default;
};

}  // namespace qat

#endif  // QAT_KERNELS_CC_SIMD_H_
