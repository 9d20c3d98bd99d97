// The views of tensor memory that the kernels pass around.
#ifndef QAT_KERNELS_CC_TENSORS_H_
#define QAT_KERNELS_CC_TENSORS_H_

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

namespace qat {

// An array of float32 or of bfloat16. Null stands for a result that nobody asked for.
struct Reals {
  void* data = nullptr;
  bool bfloat16 = false;

  explicit operator bool() const { return data != nullptr; }
  int64_t element_size() const { return bfloat16 ? 2 : 4; }
  Reals operator+(int64_t offset) const {
    return {data ? static_cast<char*>(data) + offset * element_size() : nullptr, bfloat16};
  }
};

// The layout of qat.grid.Grid.packed. A NaN scale marks a tensor that held a NaN or an infinity.
struct Grid {
  float scale, zero_point, top_code, active;
};

// An activation between two ops: `codes` while its grid is active, `values` before that.
struct Activation {
  uint8_t* codes = nullptr;
  float* values = nullptr;
  Grid grid;

  bool quantized() const { return grid.active != 0; }
  Activation operator+(int64_t offset) const {
    return quantized() ? Activation{codes + offset, nullptr, grid}
                       : Activation{nullptr, values + offset, grid};
  }
};

// One float per channel, repeated so that a flat vector loop over a channels-last tensor can load
// the entries of any lanes at once, whatever the channel count.
class PerChannel {
 public:
  static constexpr int64_t kMaxLanes = 16;

  // After how many elements such a loop is back at the table's start.
  static int64_t Period(int64_t channels) {
    const int64_t aligned = std::lcm(channels, 4 * kMaxLanes);
    return aligned <= 1024 ? aligned : channels;
  }

  PerChannel() = default;
  PerChannel(const float* values, int64_t channels)
      : period_(Period(channels)), table_(period_ + kMaxLanes) {
    for (size_t i = 0; i < table_.size(); i += channels) {
      std::copy_n(values, std::min<size_t>(channels, table_.size() - i), &table_[i]);
    }
  }
  explicit PerChannel(const std::vector<float>& values)
      : PerChannel(values.data(), values.size()) {}
  explicit PerChannel(float value) : PerChannel(&value, 1) {}

  int64_t period() const { return period_; }
  const float* data() const { return table_.data(); }

 private:
  int64_t period_ = 0;
  std::vector<float> table_;
};

}  // namespace qat

#endif  // QAT_KERNELS_CC_TENSORS_H_
