#include "workers.h"

#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>

namespace qat {

void Workers::For(int64_t count, const std::function<void(int64_t)>& task) const {
  if (threads_ == 1 || count <= 1) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  struct Progress {
    std::atomic<int64_t> claimed{0}, finished{0};
    std::once_flag failed;
    std::exception_ptr error;
  };
  // A helper may start after this call has returned. It then claims nothing and leaves `task`
  // alone, but still reads the counters.
  const auto progress = std::make_shared<Progress>();
  const auto work = [progress, count, &task] {
    for (int64_t i; (i = progress->claimed++) < count; ++progress->finished) {
      try {
        task(i);
      } catch (...) {
        std::call_once(progress->failed, [&] { progress->error = std::current_exception(); });
      }
    }
  };
  for (int64_t helper = 1; helper < std::min<int64_t>(threads_, count); ++helper) schedule_(work);
  work();
  while (progress->finished < count) std::this_thread::yield();
  if (progress->error) std::rethrow_exception(progress->error);
}

void Workers::ForGroups(int64_t count,
                        const std::function<void(int64_t, int64_t, int64_t)>& task) const {
  const int64_t groups = Groups(count);
  For(groups, [&](int64_t i) { task(i, count * i / groups, count * (i + 1) / groups); });
}

void Chunks::For(const Workers& workers, const std::function<void(Chunk)>& task) const {
  // Neighbouring chunks stay on one thread, which keeps the hardware prefetcher running.
  workers.ForGroups(count(), [&](int64_t, int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) task((*this)[i]);
  });
}

}  // namespace qat
