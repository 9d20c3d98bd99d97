// oneDNN's convolution primitives: choosing, caching and running them on borrowed threads.
#ifndef QAT_KERNELS_CC_PRIMITIVES_H_
#define QAT_KERNELS_CC_PRIMITIVES_H_

#include <memory>
#include <unordered_map>

#include "convolution.h"
#include "memory.h"
#include "oneapi/dnnl/dnnl.hpp"

namespace qat {

enum class Pass { kForward, kInputGradient, kWeightGradient };
enum class Arithmetic { kInt8, kBfloat16, kFloat32 };

// The fastest arithmetic in which this CPU convolves codes exactly.
Arithmetic ExactArithmetic(int weight_bits);
bool HasBfloat16();
bool HasAvx512();

// out[m, n] = (or +=) sum over k of a[k, m] * b[k, n], on the calling thread.
void TransposedProduct(const float* a, const float* b, int64_t k, int64_t m, int64_t n,
                       bool accumulate, float* out);

// One pass of one convolution. Safe to run from several threads at once.
class Primitive {
 public:
  // Uses float32 where oneDNN has no fast and right kernel in the `wanted` arithmetic. `threads` is
  // the size of the Workers that Run will get.
  static std::shared_ptr<const Primitive> Get(Pass, const Geometry&, Arithmetic wanted,
                                              int threads);
  Primitive(Pass, const Geometry&, const dnnl::primitive_desc&, Arithmetic);

  Arithmetic arithmetic() const { return arithmetic_; }
  bool bfloat16() const { return arithmetic_ == Arithmetic::kBfloat16; }
  size_t packed_bytes() const { return packed_.get_size(); }
  size_t scratch_bytes() const { return scratch_.get_size(); }

  // Between TensorFlow's kernel layout and the primitive's own.
  Buffer Pack(Weights, const Workers&) const;
  void UnpackGradient(void* packed, float* out, const Workers&) const;

  // The arguments are named for the forward pass; the other passes write to `input` or `weights`.
  // Weight gradients and forward outputs are float32, the rest has the arithmetic's type.
  void Run(void* input, void* weights, void* output, int32_t zero_point, void* scratch,
           const Workers&) const;

 private:
  Pass pass_;
  Geometry geometry_;
  Arithmetic arithmetic_;
  dnnl::primitive primitive_;
  dnnl::memory::desc input_, packed_, output_, scratch_;
};

}  // namespace qat

#endif  // QAT_KERNELS_CC_PRIMITIVES_H_
