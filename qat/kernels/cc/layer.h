// The fused layer: weight quantization, convolution, bias or batch norm, activation and rounding.
// qat/kernels/arithmetic.py is the readable definition of this arithmetic.
#ifndef QAT_KERNELS_CC_LAYER_H_
#define QAT_KERNELS_CC_LAYER_H_

#include "convolution.h"
#include "elementwise.h"

namespace qat {

struct Layer {
  Geometry geometry;
  Activation input;
  const float* kernel;
  int weight_bits;
  bool batch_statistics;
};

// One value per output channel. Without batch norm, all but `bias` are null.
struct Parameters {
  const float *bias, *gamma, *beta, *moving_mean, *moving_variance;
  float epsilon;
  bool per_channel, unbiased_variance;
};

// What the forward pass leaves for the backward pass, besides Output::saved.
struct Record {
  int8_t* weight_codes;  // Null if the forward pass did not round.
  float* steps;          // Of the kernel, per channel.
  float* gains;  // The derivative of batch norm by its input, with the statistics held fixed.
};

// What batch norm normalised with and, unless null, the convolution's own output.
struct Intermediates {
  float *mean, *variance, *convolved;
};

// `input` and `kernel` may be null.
struct Gradients {
  Reals input;
  float *kernel, *bias, *gamma, *beta;
};

Extent Forward(const Layer&, const Parameters&, const Output&, Record, Intermediates,
               const Workers&);
// `d_convolved` is the gradient of Intermediates::convolved, or null.
void Backward(const Layer&, Record, Reals dy, Reals d_convolved, Reals saved, Gradients,
              const Workers&);

}  // namespace qat

#endif  // QAT_KERNELS_CC_LAYER_H_
