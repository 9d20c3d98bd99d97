// Depthwise convolution as direct loops over rows; oneDNN's backward pass is several times slower.
#include <algorithm>
#include <vector>

#include "convolution.h"
#include "memory.h"
#include "simd.h"

namespace qat {
namespace {

// The last few rows of an image as float32, with zeros on both sides.
class RowWindow {
 public:
  // Counts are in floats. `fill` writes a row's `row_size` floats.
  RowWindow(int64_t rows, int64_t margin, int64_t row_size, int64_t padded_size,
            Convolution::GradientSource fill)
      : margin_(margin),
        row_size_(row_size),
        pitch_(Padded(std::max(padded_size, margin + row_size)) + PerChannel::kMaxLanes),
        held_(rows, -1),
        rows_(Buffer::OfFloats(rows * pitch_)),
        fill_(std::move(fill)) {
    for (int64_t slot = 0; slot < rows; ++slot) {
      float* start = rows_.floats() + slot * pitch_;
      std::fill(start, start + margin, 0.0f);
      std::fill(start + margin + row_size, start + pitch_, 0.0f);
    }
  }

  static int64_t Padded(int64_t floats) {
    return CeilDiv(floats, PerChannel::kMaxLanes) * PerChannel::kMaxLanes;
  }

  // The first real pixel of a row, counted over the whole batch.
  const float* Row(int64_t row) {
    const int64_t slot = row % held_.size();
    float* pixels = rows_.floats() + slot * pitch_ + margin_;
    if (held_[slot] != row) fill_(row * row_size_, row_size_, {pixels});
    held_[slot] = row;
    return pixels;
  }

 private:
  int64_t margin_, row_size_, pitch_;
  std::vector<int64_t> held_;
  Buffer rows_;
  Convolution::GradientSource fill_;
};

class Depthwise final : public Convolution {
 public:
  Depthwise(const Geometry& geometry, Activation input, Weights weights, const Workers& workers)
      : y_(geometry.y),
        x_(geometry.x),
        channels_(geometry.in_channels),
        pitch_(RowWindow::Padded(channels_)),
        taps_(y_.kernel * x_.kernel),
        out_rows_(geometry.batch * y_.out),
        rows_per_chunk_(CeilDiv(Chunks::PixelsPerChunk(channels_), x_.out)),
        chunks_(geometry.out_pixels(), channels_, rows_per_chunk_ * x_.out),
        input_(input),
        workers_(workers),
        weights_(taps_ * pitch_) {
    for (int64_t tap = 0; tap < taps_; ++tap) {
      const auto copy = [&](auto* from) {
        std::copy_n(from + tap * channels_, channels_, &weights_[tap * pitch_]);
      };
      weights.codes ? copy(weights.codes) : copy(weights.values);
    }
  }

  int64_t chunks() const override { return chunks_.count(); }

  void Forward(float* kept, const Sink& sink) const override {
    const int64_t row_size = x_.out * channels_;
    workers_.ForGroups(chunks(), [&](int64_t, int64_t begin, int64_t end) {
      RowWindow inputs = InputWindow();
      const Buffer scratch = Buffer::OfFloats(kept ? 0 : chunks_[0].size);
      std::vector<Tap> taps;
      for (int64_t i = begin; i < end; ++i) {
        const Chunk chunk = chunks_[i];
        float* out = kept ? kept + chunk.begin : scratch.floats();
        for (int64_t done = 0; done < chunk.size; done += row_size) {
          InputTaps(inputs, (chunk.begin + done) / row_size, weights_.data(), taps);
          simd_.ApplyTaps(taps.data(), taps.size(), x_.out, channels_, x_.stride * channels_,
                          out + done, channels_);
        }
        sink(chunk, out);
      }
    });
  }

  void Backward(const GradientSource& source, Reals input_gradient,
                float* weight_gradient) const override {
    std::vector<std::vector<float>> partials(workers_.Groups(chunks()));
    workers_.ForGroups(chunks(), [&](int64_t group, int64_t begin, int64_t end) {
      RowWindow inputs = InputWindow(), gradients = GradientWindow(source);
      const Buffer scratch = Buffer::OfFloats(x_.in * channels_);
      std::vector<Tap> taps;
      partials[group].resize(weights_.size());
      const int64_t last = std::min(end * rows_per_chunk_, out_rows_);
      for (int64_t row = begin * rows_per_chunk_; row < last; ++row) {
        if (weight_gradient) {
          InputTaps(inputs, row, partials[group].data(), taps);
          simd_.CorrelateTaps(taps.data(), taps.size(), x_.out, channels_, x_.stride * channels_,
                              gradients.Row(row));
        }
        if (!input_gradient) continue;
        // Each output row answers for `stride` input rows, and the last one for the rest too.
        const int64_t image = row / y_.out, out_y = row % y_.out;
        const int64_t stop = out_y + 1 == y_.out ? y_.in : std::min(y_.in, (out_y + 1) * y_.stride);
        for (int64_t in_y = out_y * y_.stride; in_y < stop; ++in_y) {
          InputGradientRow(gradients, image, in_y, taps, scratch.floats());
          simd_.Convert({scratch.data()}, x_.in * channels_,
                        input_gradient + (image * y_.in + in_y) * x_.in * channels_);
        }
      }
    });
    if (!weight_gradient) return;
    std::fill_n(weight_gradient, taps_ * channels_, 0.0f);
    for (const auto& partial : partials) {
      for (int64_t tap = 0; tap < taps_; ++tap) {
        simd_.Accumulate(&partial[tap * pitch_], channels_, weight_gradient + tap * channels_);
      }
    }
  }

 private:
  RowWindow InputWindow() const {
    return RowWindow(std::min(y_.span(), y_.in), x_.before * channels_, x_.in * channels_,
                     (x_.before + x_.in + x_.after) * channels_,
                     [this](int64_t begin, int64_t size, Reals out) {
                       simd_.Decode(input_ + begin, size, 1, out);
                     });
  }

  RowWindow GradientWindow(const GradientSource& source) const {
    const int64_t margin = x_.span() / x_.stride, reach = (x_.in + x_.before) / x_.stride + 1;
    return RowWindow(std::min(y_.span() / y_.stride + 2, y_.out), margin * channels_,
                     x_.out * channels_, (margin + reach) * channels_, source);
  }

  // Pairs the input pixels under an output row with the rows of `weights`.
  void InputTaps(RowWindow& inputs, int64_t out_row, float* weights, std::vector<Tap>& taps) const {
    taps.clear();
    for (int64_t ky = 0; ky < y_.kernel; ++ky) {
      const int64_t in_y = out_row % y_.out * y_.stride + ky * y_.dilation - y_.before;
      if (in_y < 0 || in_y >= y_.in) continue;
      const float* pixels = inputs.Row(out_row / y_.out * y_.in + in_y);
      for (int64_t kx = 0; kx < x_.kernel; ++kx) {
        taps.push_back({pixels + (kx * x_.dilation - x_.before) * channels_,
                        weights + (ky * x_.kernel + kx) * pitch_});
      }
    }
  }

  // Input columns that are a stride apart meet the same taps, at consecutive output columns.
  void InputGradientRow(RowWindow& gradients, int64_t image, int64_t in_y, std::vector<Tap>& taps,
                        float* out) const {
    for (int64_t phase = 0; phase < std::min(x_.stride, x_.in); ++phase) {
      taps.clear();
      for (int64_t ky = 0; ky < y_.kernel; ++ky) {
        const int64_t top = in_y + y_.before - ky * y_.dilation;
        if (top < 0 || top % y_.stride || top / y_.stride >= y_.out) continue;
        const float* pixels = gradients.Row(image * y_.out + top / y_.stride);
        for (int64_t kx = 0; kx < x_.kernel; ++kx) {
          const int64_t left = phase + x_.before - kx * x_.dilation;
          if (left % x_.stride) continue;
          taps.push_back(
              {pixels + left / x_.stride * channels_, &weights_[(ky * x_.kernel + kx) * pitch_]});
        }
      }
      simd_.ApplyTaps(taps.data(), taps.size(), CeilDiv(x_.in - phase, x_.stride), channels_,
                      channels_, out + phase * channels_, x_.stride * channels_);
    }
  }

  const Simd& simd_ = Simd::Get();
  const Axis y_, x_;
  const int64_t channels_, pitch_, taps_, out_rows_, rows_per_chunk_;
  const Chunks chunks_;
  const Activation input_;
  const Workers& workers_;
  mutable std::vector<float> weights_;  // Only read, but a Tap's weights are writable.
};

}  // namespace

std::unique_ptr<Convolution> MakeDepthwise(const Geometry& geometry, Activation input,
                                           Weights weights, const Workers& workers) {
  return std::make_unique<Depthwise>(geometry, input, weights, workers);
}

}  // namespace qat
