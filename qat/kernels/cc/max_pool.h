// Max pooling on codes. The geometry's kernel is the window, of at most 256 positions.
#ifndef QAT_KERNELS_CC_MAX_POOL_H_
#define QAT_KERNELS_CC_MAX_POOL_H_

#include "convolution.h"

namespace qat {

// Of the padding, only these many pixels next to the image count as zeros; the rest is ignored.
struct Zeros {
  int64_t top, bottom, left, right;
};

// `winners` gets the position in its window of each output's first maximum.
void MaxPool(const Geometry&, Zeros, Activation in, Activation out, uint8_t* winners,
             const Workers&);
void MaxPoolGradient(const Geometry&, Reals dy, const uint8_t* winners, Reals out, const Workers&);

}  // namespace qat

#endif  // QAT_KERNELS_CC_MAX_POOL_H_
