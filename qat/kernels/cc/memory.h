// Pooled memory for the kernels' outputs and scratch space.
#ifndef QAT_KERNELS_CC_MEMORY_H_
#define QAT_KERNELS_CC_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <memory>

namespace tsl {
class Allocator;
}

namespace qat {

// Keeps its pages from step to step. With malloc, a step spends much of its time in page faults.
tsl::Allocator* Pool();

// Uninitialised, cache-line aligned memory from the pool. Throws std::bad_alloc.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t bytes);
  static Buffer OfFloats(int64_t count) { return Buffer(count * sizeof(float)); }

  void* data() const { return data_.get(); }
  float* floats() const { return static_cast<float*>(data()); }

 private:
  struct Release {
    void operator()(void* data) const;
  };
  std::unique_ptr<void, Release> data_;
};

}  // namespace qat

#endif  // QAT_KERNELS_CC_MEMORY_H_
