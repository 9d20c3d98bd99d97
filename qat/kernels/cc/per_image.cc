#include "per_image.h"

#include "memory.h"

namespace qat {
namespace {

int64_t ChunksPerImage(Images images) { return Chunks(images.pixels, images.channels).count(); }

// Calls task(image, chunk) for chunks that never span two images.
void ForChunks(Images images, const Workers& workers,
               const std::function<void(int64_t, Chunk)>& task) {
  const Chunks chunks(images.pixels, images.channels);
  workers.For(images.count * chunks.count(), [&](int64_t index) {
    const int64_t image = index / chunks.count();
    const Chunk own = chunks[index % chunks.count()];
    task(image, {index, image * images.pixels * images.channels + own.begin, own.size});
  });
}

// Adds up, for each image, one of the two sums per channel that each of its chunks has.
void Total(Images images, const std::vector<double>& sums, int which, double factor, float* out) {
  const int64_t chunks = ChunksPerImage(images), channels = images.channels;
  for (int64_t image = 0; image < images.count; ++image) {
    std::vector<double> total(channels);
    for (int64_t chunk = image * chunks; chunk < (image + 1) * chunks; ++chunk) {
      for (int64_t c = 0; c < channels; ++c) total[c] += sums[(2 * chunk + which) * channels + c];
    }
    for (int64_t c = 0; c < channels; ++c) out[image * channels + c] = total[c] * factor;
  }
}

Buffer Decoded(Activation input, Chunk chunk) {
  Buffer decoded = Buffer::OfFloats(chunk.size);
  Simd::Get().Decode(input + chunk.begin, chunk.size, 1, {decoded.data()});
  return decoded;
}

}  // namespace

void PixelMeans(Images images, Activation input, float* means, const Workers& workers) {
  std::vector<double> sums(images.count * ChunksPerImage(images) * 2 * images.channels);
  ForChunks(images, workers, [&](int64_t, Chunk chunk) {
    Simd::Get().Moments(Decoded(input, chunk).floats(), chunk.size, images.channels,
                        &sums[chunk.index * 2 * images.channels]);
  });
  Total(images, sums, 0, static_cast<double>(input.grid.scale) / images.pixels, means);
}

Extent Gate(Images images, Activation input, const float* gains, const Output& output,
            const Workers& workers) {
  const int64_t channels = images.channels;
  const auto same = [&](float value) { return PerChannel(std::vector<float>(channels, value)); };
  const PerChannel zero = same(0);
  const Epilogue shared = {same(1),
                           zero,
                           {},
                           zero,
                           zero,
                           same(input.grid.scale),
                           output.low_in_steps(),
                           output.high_in_steps()};
  const float ratio = input.grid.scale / output.activation.grid.scale;
  std::vector<Extent> extents(images.count * ChunksPerImage(images));
  ForChunks(images, workers, [&](int64_t image, Chunk chunk) {
    std::vector<float> scaled(gains + image * channels, gains + (image + 1) * channels);
    for (float& gain : scaled) gain *= ratio;
    Epilogue epilogue = shared;
    epilogue.gain = PerChannel(scaled);
    extents[chunk.index] = output.Finish(chunk, Decoded(input, chunk).floats(), epilogue);
  });
  return Union(extents);
}

void GateGradient(Images images, Reals dy, Reals saved, const float* gains, Reals input_gradient,
                  float* gains_gradient, const Workers& workers) {
  const int64_t channels = images.channels;
  const PerChannel zero((std::vector<float>(channels)));
  std::vector<double> sums(images.count * ChunksPerImage(images) * 2 * channels);
  ForChunks(images, workers, [&](int64_t image, Chunk chunk) {
    Simd::Get().GradientSums(dy + chunk.begin, saved + chunk.begin, chunk.size, channels,
                             &sums[chunk.index * 2 * channels]);
    Simd::Get().Backpropagate(dy + chunk.begin, saved + chunk.begin, chunk.size,
                              {PerChannel(gains + image * channels, channels), zero, zero},
                              input_gradient + chunk.begin);
  });
  Total(images, sums, 1, 1, gains_gradient);
}

}  // namespace qat
