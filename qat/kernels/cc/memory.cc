#include "memory.h"

#include <sys/mman.h>

#include <new>

#include "xla/tsl/framework/bfc_allocator.h"

namespace qat {
namespace {

constexpr size_t kLimit = size_t{1} << 44;

// Asks for each region right behind the last, so that the pool is one block whose free parts merge.
class HugePages : public tsl::SubAllocator {
 public:
  HugePages() : SubAllocator({}, {}) {}

  void* Alloc(size_t, size_t bytes, size_t* received) override {
    void* pages = mmap(end_, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return nullptr;
    madvise(pages, bytes, MADV_HUGEPAGE);  // Only a hint.
    *received = bytes;
    end_ = static_cast<char*>(pages) + bytes;
    return pages;
  }
  void Free(void* pages, size_t bytes) override { munmap(pages, bytes); }
  bool SupportsCoalescing() const override { return true; }

 private:
  void* end_ = reinterpret_cast<void*>(kLimit);  // Only a hint too, far from other mappings.
};

}  // namespace

tsl::Allocator* Pool() {
#ifdef __SANITIZE_ADDRESS__
  return tsl::cpu_allocator();  // A pool would hide overruns from the sanitizer.
#else
  // Never destroyed: tensors may outlive static destructors.
  static tsl::Allocator* const pool = [] {
    tsl::BFCAllocator::Options options;
    options.allow_retry_on_failure = false;
    options.fragmentation_fraction = 4096.0 / kLimit;  // Or a block is up to twice its tensor.
    return new tsl::BFCAllocator(std::make_unique<HugePages>(), kLimit, "qat", options);
  }();
  return pool;
#endif
}

Buffer::Buffer(size_t bytes) {
  if (bytes == 0) return;
  data_.reset(Pool()->AllocateRaw(64, bytes));
  if (!data_) throw std::bad_alloc();
}

void Buffer::Release::operator()(void* data) const { Pool()->DeallocateRaw(data); }

}  // namespace qat
