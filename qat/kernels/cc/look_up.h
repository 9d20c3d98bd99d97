// An activation function of codes, as a table.
#ifndef QAT_KERNELS_CC_LOOK_UP_H_
#define QAT_KERNELS_CC_LOOK_UP_H_

#include "elementwise.h"

namespace qat {

constexpr int64_t kCodes = 256;

// `results` has the real result for each code. The extent is that of the codes between the input's
// lowest and highest.
Extent LookUp(const uint8_t* codes, int64_t size, const float* results, const Output&,
              const Workers&);

// `slopes` has one entry for each code or, without codes, for each element.
void LookUpGradient(const uint8_t* codes, int64_t size, const float* slopes, Reals dy, Reals out,
                    const Workers&);

}  // namespace qat

#endif  // QAT_KERNELS_CC_LOOK_UP_H_
