// Convolutions of integer codes, which hand their results over while those are still in cache.
#ifndef QAT_KERNELS_CC_CONVOLUTION_H_
#define QAT_KERNELS_CC_CONVOLUTION_H_

#include <cstdint>
#include <functional>
#include <memory>

#include "tensors.h"
#include "workers.h"

namespace qat {

struct Axis {
  int64_t in = 1, out = 1, kernel = 1, stride = 1, dilation = 1, before = 0, after = 0;

  int64_t span() const { return (kernel - 1) * dilation + 1; }
  bool pointwise() const { return kernel == 1 && stride == 1 && before == 0 && after == 0; }
};

// Activations are NHWC, and kernels are [height, width, in_channels / groups, out_channels].
struct Geometry {
  int64_t batch = 1, in_channels = 1, out_channels = 1, groups = 1;
  Axis y, x;
  int64_t transposed = 0;     // The strides and paddings then apply to the output.
  int64_t outputs_first = 0;  // The kernel's last two axes are swapped.

  int64_t in_pixels() const { return batch * y.in * x.in; }
  int64_t out_pixels() const { return batch * y.out * x.out; }
  int64_t kernel_rows() const { return y.kernel * x.kernel * in_channels / groups; }
  int64_t kernel_size() const { return kernel_rows() * out_channels; }
  bool depthwise() const { return groups == in_channels && groups == out_channels; }
};

// `values` count only where `codes` is null.
struct Weights {
  const int8_t* codes;
  const float* values;
  int bits;
};

// Convolves the input's codes, less their zero point, with the weights' codes. Scales are the
// caller's business. The callbacks run concurrently.
class Convolution {
 public:
  using Sink = std::function<void(Chunk, const float* accumulators)>;
  using GradientSource = std::function<void(int64_t begin, int64_t size, Reals out)>;

  virtual ~Convolution() = default;

  // How many chunks Forward gives to its sink.
  virtual int64_t chunks() const = 0;

  // Also leaves all accumulators in `kept`, unless that is null.
  virtual void Forward(float* kept, const Sink&) const = 0;

  // Skips a gradient whose destination is null. If `input_gradient` is of type bfloat16, null or
  // not, the arithmetic may be too.
  virtual void Backward(const GradientSource&, Reals input_gradient,
                        float* weight_gradient) const = 0;
};

std::unique_ptr<Convolution> MakeDepthwise(const Geometry&, Activation, Weights, const Workers&);
std::unique_ptr<Convolution> MakeTransposed(const Geometry&, Activation, Weights, const Workers&);
std::unique_ptr<Convolution> MakeGeneral(const Geometry&, Activation, Weights, const Workers&);

}  // namespace qat

#endif  // QAT_KERNELS_CC_CONVOLUTION_H_
