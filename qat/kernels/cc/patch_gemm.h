// The kernel's gradient as a float32 matrix product over image patches. On AVX2 this is about
// a quarter faster than oneDNN's own backward convolution.
#ifndef QAT_KERNELS_CC_PATCH_GEMM_H_
#define QAT_KERNELS_CC_PATCH_GEMM_H_

#include "convolution.h"

namespace qat {

bool SuitsPatches(const Geometry&);

// `out` has the kernel's layout.
void CorrelatePatches(const Geometry&, Activation input, const float* gradient, float* out,
                      const Workers&);

}  // namespace qat

#endif  // QAT_KERNELS_CC_PATCH_GEMM_H_
