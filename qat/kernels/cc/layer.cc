#include "layer.h"

#include <cmath>

#include "memory.h"

namespace qat {
namespace {

// As in qat/grid.py.
constexpr double kSmallestWeightScale = 1e-12;
constexpr double kLargestBias = 0x1p30;

// One output channel with batch norm's moving statistics folded in.
struct Folded {
  double factor, bias;
  float sign = 1, step = 1, scale = 1;
};

double At(const float* values, int64_t channel, double absent) {
  return values ? values[channel] : absent;
}

double InverseDeviation(const Parameters& p, double variance) {
  return p.gamma ? 1 / std::sqrt(variance + p.epsilon) : 1;
}

std::vector<Folded> Fold(const Parameters& p, int64_t channels) {
  std::vector<Folded> folded(channels);
  for (int64_t c = 0; c < channels; ++c) {
    const double factor = At(p.gamma, c, 1) * InverseDeviation(p, At(p.moving_variance, c, 1));
    folded[c] = {factor, At(p.beta, c, 0) + (At(p.bias, c, 0) - At(p.moving_mean, c, 0)) * factor};
  }
  return folded;
}

// The twin of qat.grid.weight_grid. Returns whether all weights were finite.
bool QuantizeKernel(const Layer& layer, bool per_channel, std::vector<Folded>& folded,
                    int8_t* codes, const Workers& workers) {
  const Simd& simd = Simd::Get();
  const int64_t channels = layer.geometry.out_channels;
  const Chunks chunks(layer.geometry.kernel_rows(), channels);
  std::vector<float> partial(chunks.count() * channels), largest(channels);
  chunks.For(workers, [&](Chunk chunk) {
    simd.Magnitudes(layer.kernel + chunk.begin, chunk.size, channels,
                    &partial[chunk.index * channels]);
  });
  simd.Magnitudes(partial.data(), partial.size(), channels, largest.data());

  const double top_code = (1 << (layer.weight_bits - 1)) - 1;
  const auto own_step = [&](int64_t c) {
    return std::max(largest[c] / top_code, kSmallestWeightScale);
  };
  std::vector<double> scales(channels);
  for (int64_t c = 0; c < channels; ++c) {
    const double bias_floor = std::abs(folded[c].bias) / (layer.input.grid.scale * kLargestBias);
    scales[c] =
        std::max({std::abs(folded[c].factor) * own_step(c), bias_floor, kSmallestWeightScale});
  }
  if (!per_channel) scales.assign(channels, *std::max_element(scales.begin(), scales.end()));

  std::vector<float> inverse_steps(channels);
  bool finite = true;
  for (int64_t c = 0; c < channels; ++c) {
    Folded& f = folded[c];
    const bool alive = std::abs(f.factor) * largest[c] > 0.5 * scales[c];
    f.scale = scales[c];
    f.step = alive ? scales[c] / std::abs(f.factor) : own_step(c);
    f.sign = alive ? std::copysign(1.0, f.factor) : 0;
    inverse_steps[c] = 1 / f.step;
    finite &= std::isfinite(largest[c] + f.factor + f.bias);
  }
  const PerChannel factors(inverse_steps);
  chunks.For(workers, [&](Chunk chunk) {
    simd.RoundWeights(layer.kernel + chunk.begin, chunk.size, factors, top_code,
                      codes + chunk.begin);
  });
  return finite;
}

// Two sums per channel from each chunk, added up in a fixed order.
class ChunkSums {
 public:
  ChunkSums(int64_t chunks, int64_t channels)
      : chunks_(chunks), width_(2 * channels), partial_(chunks * width_ * sizeof(double)) {}

  double* Of(int64_t chunk) const { return static_cast<double*>(partial_.data()) + chunk * width_; }

  std::vector<double> Total() const {
    std::vector<double> total(width_);
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      const double* sums = Of(chunk);
      for (int64_t i = 0; i < width_; ++i) total[i] += sums[i];
    }
    return total;
  }

 private:
  int64_t chunks_, width_;
  Buffer partial_;
};

// `moments` holds the accumulators' sums and sums of squares, or nothing to use moving statistics.
Epilogue MakeEpilogue(const Layer& layer, const Parameters& p, const std::vector<Folded>& folded,
                      const std::vector<double>& moments, const Output& output, Record record,
                      Intermediates statistics) {
  const int64_t channels = folded.size();
  const double pixels = layer.geometry.out_pixels();
  const float in_scale = layer.input.grid.scale, out_scale = output.activation.grid.scale;
  std::vector<float> sign(channels, 1), shift(channels), gain(channels), offset(channels);
  std::vector<float> center(channels), inverse_deviation(channels);
  for (int64_t c = 0; c < channels; ++c) {
    const Folded& f = folded[c];
    const double unit = static_cast<double>(in_scale) * f.step, bias = At(p.bias, c, 0);
    double mean = At(p.moving_mean, c, 0), variance = At(p.moving_variance, c, 1), correction = 1;
    if (!moments.empty()) {
      const double average = moments[c] / pixels;
      mean = average * unit + bias;
      variance = std::max(moments[channels + c] / pixels - average * average, 0.0) * unit * unit;
      if (p.unbiased_variance) correction = pixels / std::max(pixels - 1, 1.0);
    }
    const double normaliser = InverseDeviation(p, variance);
    const double factor = At(p.gamma, c, 1) * normaliser;
    if (p.gamma) {
      center[c] = moments.empty() ? (mean - bias) / unit : moments[c] / pixels;
      inverse_deviation[c] = unit * normaliser;
    }
    if (!moments.empty()) {
      shift[c] = -center[c];
      gain[c] = unit * factor / out_scale;
      offset[c] = p.beta[c] / out_scale;
    } else if (layer.input.quantized()) {
      // In float32 and in this order, as LiteRT has it.
      const float bias_scale = in_scale * f.scale;
      sign[c] = f.sign;
      shift[c] = std::nearbyint(f.bias / bias_scale);
      gain[c] = bias_scale / out_scale;
    } else {
      gain[c] = unit * factor / out_scale;
      offset[c] = f.bias / out_scale;
    }
    record.steps[c] = f.step;
    record.gains[c] = factor;
    statistics.mean[c] = mean;
    statistics.variance[c] = variance * correction;
  }
  return {PerChannel(sign),      PerChannel(shift),     PerChannel(gain),
          PerChannel(offset),    PerChannel(center),    PerChannel(inverse_deviation),
          output.low_in_steps(), output.high_in_steps()};
}

std::unique_ptr<Convolution> MakeConvolution(const Layer& layer, Record record,
                                             const Workers& workers) {
  const Weights weights = {record.weight_codes, layer.kernel, layer.weight_bits};
  const auto make = layer.geometry.transposed    ? MakeTransposed
                    : layer.geometry.depthwise() ? MakeDepthwise
                                                 : MakeGeneral;
  return make(layer.geometry, layer.input, weights, workers);
}

}  // namespace

Extent Forward(const Layer& layer, const Parameters& parameters, const Output& output,
               Record record, Intermediates inner, const Workers& workers) {
  const int64_t channels = layer.geometry.out_channels, pixels = layer.geometry.out_pixels();
  std::vector<Folded> folded = Fold(parameters, channels);
  const bool finite =
      !layer.input.quantized() ||
      QuantizeKernel(layer, parameters.per_channel, folded, record.weight_codes, workers);
  const auto make_epilogue = [&](const std::vector<double>& moments) {
    return MakeEpilogue(layer, parameters, folded, moments, output, record, inner);
  };
  if (pixels == 0) {
    make_epilogue({});  // Fills the record and the statistics.
    return {};
  }

  const auto convolution = MakeConvolution(layer, record, workers);
  std::vector<float> units(channels);
  for (int64_t c = 0; c < channels; ++c) units[c] = layer.input.grid.scale * folded[c].step;
  const PerChannel to_real(units);
  Epilogue epilogue;
  std::vector<Extent> extents;
  const auto finish = [&](Chunk chunk, const float* accumulators) {
    extents[chunk.index] = output.Finish(chunk, accumulators, epilogue);
    if (!inner.convolved) return;
    Simd::Get().Multiply(accumulators, to_real, chunk.size, inner.convolved + chunk.begin);
  };
  if (layer.batch_statistics) {
    const Buffer kept = Buffer::OfFloats(pixels * channels);
    const ChunkSums moments(convolution->chunks(), channels);
    convolution->Forward(kept.floats(), [&](Chunk chunk, const float* accumulators) {
      Simd::Get().Moments(accumulators, chunk.size, channels, moments.Of(chunk.index));
    });
    epilogue = make_epilogue(moments.Total());
    const Chunks chunks(pixels, channels);
    extents.resize(chunks.count());
    chunks.For(workers, [&](Chunk chunk) { finish(chunk, kept.floats() + chunk.begin); });
  } else {
    epilogue = make_epilogue({});
    extents.resize(convolution->chunks());
    convolution->Forward(nullptr, finish);
  }
  Extent extent = Union(extents);
  extent.finite &= finite;
  return extent;
}

void Backward(const Layer& layer, Record record, Reals dy, Reals d_convolved, Reals saved,
              Gradients gradients, const Workers& workers) {
  const Simd& simd = Simd::Get();
  const Geometry& geometry = layer.geometry;
  const int64_t channels = geometry.out_channels, pixels = geometry.out_pixels();
  const Chunks chunks(pixels, channels);
  const ChunkSums partial(chunks.count(), channels);
  chunks.For(workers, [&](Chunk chunk) {
    simd.GradientSums(dy + chunk.begin, saved + chunk.begin, chunk.size, channels,
                      partial.Of(chunk.index));
  });
  const std::vector<double> sums = partial.Total();

  // The convolution gets the gradient times the kernel's step, so that it can use the codes.
  std::vector<float> gain(channels), shift(channels), slope(channels), unscale(channels);
  for (int64_t c = 0; c < channels; ++c) {
    gradients.beta[c] = sums[c];
    gradients.gamma[c] = sums[channels + c];
    gradients.bias[c] = layer.batch_statistics ? 0 : sums[c] * record.gains[c];
    gain[c] = record.gains[c] * record.steps[c];
    if (layer.batch_statistics) {
      shift[c] = gain[c] * sums[c] / pixels;
      slope[c] = gain[c] * sums[channels + c] / pixels;
    }
    unscale[c] = layer.input.grid.scale / record.steps[c];
  }
  if (pixels == 0) {
    if (gradients.kernel) std::fill_n(gradients.kernel, geometry.kernel_size(), 0.0f);
    const int64_t bytes = geometry.in_pixels() * geometry.in_channels * dy.element_size();
    if (gradients.input) std::fill_n(static_cast<char*>(gradients.input.data), bytes, 0);
    return;
  }
  if (!gradients.input && !gradients.kernel) return;

  const EpilogueGradient epilogue = {PerChannel(gain), PerChannel(shift), PerChannel(slope)};
  const PerChannel steps(record.steps, channels);
  const auto source = [&](int64_t begin, int64_t size, Reals out) {
    if (!d_convolved) return simd.Backpropagate(dy + begin, saved + begin, size, epilogue, out);
    const Buffer total = Buffer::OfFloats(size), direct = Buffer::OfFloats(size);
    simd.Backpropagate(dy + begin, saved + begin, size, epilogue, {total.data()});
    simd.Multiply(static_cast<float*>(d_convolved.data) + begin, steps, size, direct.floats());
    simd.Accumulate(direct.floats(), size, total.floats());
    simd.Convert({total.data()}, size, out);
  };
  MakeConvolution(layer, record, workers)->Backward(source, gradients.input, gradients.kernel);
  if (!gradients.kernel) return;
  const PerChannel factors(unscale);
  Chunks(geometry.kernel_rows(), channels).For(workers, [&](Chunk chunk) {
    float* part = gradients.kernel + chunk.begin;
    simd.Multiply(part, factors, chunk.size, part);
  });
}

}  // namespace qat
