// The ops of squeeze-and-excite, which have one number for each image and channel.
#ifndef QAT_KERNELS_CC_PER_IMAGE_H_
#define QAT_KERNELS_CC_PER_IMAGE_H_

#include "elementwise.h"

namespace qat {

struct Images {
  int64_t count, pixels, channels;
};

void PixelMeans(Images, Activation, float* means, const Workers&);

// Output::saved gets the real input, for the gradient of the gains.
Extent Gate(Images, Activation, const float* gains, const Output&, const Workers&);
void GateGradient(Images, Reals dy, Reals saved, const float* gains, Reals input_gradient,
                  float* gains_gradient, const Workers&);

}  // namespace qat

#endif  // QAT_KERNELS_CC_PER_IMAGE_H_
