// Fork-join parallelism on a borrowed thread pool.
#ifndef QAT_KERNELS_CC_WORKERS_H_
#define QAT_KERNELS_CC_WORKERS_H_

#include <algorithm>
#include <cstdint>
#include <functional>
#include <utility>

namespace qat {

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

class Workers {
 public:
  using Schedule = std::function<void(std::function<void()>)>;

  // Runs everything on the calling thread.
  Workers() = default;
  Workers(int threads, Schedule schedule) : threads_(threads), schedule_(std::move(schedule)) {}

  int threads() const { return threads_; }

  // Calls task(0) .. task(count - 1) in any order and rethrows the first exception. The caller
  // works too, so a busy pool slows this down but cannot block it.
  void For(int64_t count, const std::function<void(int64_t)>& task) const;

  // Splits [0, count) into Groups(count) runs, for work that keeps scratch memory or partial sums
  // from item to item. The split never depends on timing, so neither do those sums.
  int64_t Groups(int64_t count) const { return std::min<int64_t>(count, 4 * threads_); }
  void ForGroups(int64_t count,
                 const std::function<void(int64_t group, int64_t begin, int64_t end)>& task) const;

 private:
  int threads_ = 1;
  Schedule schedule_;
};

// A run of pixels of a channels-last tensor, as flat element offsets.
struct Chunk {
  int64_t index, begin, size;
};

// Cuts a tensor into cache-sized runs of pixels. The cuts depend on the shape alone, so sums that
// are formed per chunk come out the same with any number of threads.
class Chunks {
 public:
  Chunks(int64_t pixels, int64_t channels, int64_t pixels_per_chunk)
      : total_(pixels * channels), step_(pixels_per_chunk * channels) {}
  Chunks(int64_t pixels, int64_t channels) : Chunks(pixels, channels, PixelsPerChunk(channels)) {}

  // At least 48 pixels, or the per-channel work of a chunk would outweigh its elements.
  static int64_t PixelsPerChunk(int64_t channels) {
    return std::max<int64_t>(48, kElements / channels);
  }

  int64_t count() const { return CeilDiv(total_, step_); }
  Chunk operator[](int64_t i) const { return {i, i * step_, std::min(step_, total_ - i * step_)}; }
  void For(const Workers& workers, const std::function<void(Chunk)>& task) const;

 private:
  static constexpr int64_t kElements = 32768;
  int64_t total_, step_;
};

}  // namespace qat

#endif  // QAT_KERNELS_CC_WORKERS_H_
