// Where oneDNN's convolutions can be trusted. Elsewhere, the AVX-512 and AMX kernels of oneDNN 3.14
// have given wrong results, with no error.
#ifndef QAT_KERNELS_CC_TRUSTED_H_
#define QAT_KERNELS_CC_TRUSTED_H_

#include <cstring>

#include "primitives.h"

namespace qat {

// Whether every output has a tap outside the padding.
inline bool ReachesInput(const Axis& axis) {
  for (int64_t out = 0; out < axis.out; ++out) {
    const int64_t first = out * axis.stride - axis.before;
    const int64_t tap = first < 0 ? CeilDiv(-first, axis.dilation) : 0;
    if (tap >= axis.kernel || first + tap * axis.dilation >= axis.in) return false;
  }
  return true;
}

// With a stride and few channels, the 1x1 kernels' weight gradients are wrong in any arithmetic.
inline bool IsTrustedWeightKernel(const Geometry& g, const char* name) {
  return g.y.stride * g.x.stride == 1 || !std::strstr(name, "1x1");
}

// For int8 and bfloat16.
inline bool IsTrustedShape(Pass pass, const Geometry& g) {
  constexpr int64_t kWidestGroup = 16;  // Beyond one block of channels, groups are mixed up.
  const int64_t written = pass == Pass::kForward ? g.out_channels : g.in_channels;
  if (g.groups > 1 && written / g.groups > kWidestGroup) return false;
  if (!ReachesInput(g.y) || !ReachesInput(g.x)) return false;
  if (pass != Pass::kWeightGradient) return true;
  const auto ordinary = [](const Axis& a) {
    return a.dilation == 1 && a.in > a.kernel / 2 && a.in >= a.stride;
  };
  const bool takes_colours = g.in_channels / g.groups < 4;  // Those have a code path of their own.
  return ordinary(g.y) && ordinary(g.x) && !takes_colours;
}

}  // namespace qat

#endif  // QAT_KERNELS_CC_TRUSTED_H_
