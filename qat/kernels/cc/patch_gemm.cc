#include "patch_gemm.h"

#include "memory.h"
#include "primitives.h"
#include "simd.h"

namespace qat {
namespace {

// A block of patches this large stays in L2.
constexpr int64_t kPixels = 256, kColumns = 288;

struct Span {
  int64_t begin, size;
};

// Copies some columns of the patches under some output pixels. A patch is a kernel's worth of
// input.
template <class T>
void Gather(const Geometry& g, const T* input, T padding, Span pixels, Span columns, T* out) {
  struct Run {
    int64_t dy, dx, channel, size;
  };
  std::vector<Run> runs;
  for (int64_t at = columns.begin, end = at + columns.size; at < end; at += runs.back().size) {
    const int64_t tap = at / g.in_channels, channel = at % g.in_channels;
    runs.push_back({tap / g.x.kernel * g.y.dilation - g.y.before,
                    tap % g.x.kernel * g.x.dilation - g.x.before, channel,
                    std::min(g.in_channels - channel, end - at)});
  }
  for (int64_t pixel = pixels.begin; pixel < pixels.begin + pixels.size; ++pixel) {
    const int64_t row = pixel / g.x.out, image = row / g.y.out;
    const int64_t top = row % g.y.out * g.y.stride, left = pixel % g.x.out * g.x.stride;
    for (const Run& run : runs) {
      const int64_t y = top + run.dy, x = left + run.dx;
      if (y < 0 || y >= g.y.in || x < 0 || x >= g.x.in) {
        out = std::fill_n(out, run.size, padding);
        continue;
      }
      const T* from = input + ((image * g.y.in + y) * g.x.in + x) * g.in_channels + run.channel;
      out = std::copy_n(from, run.size, out);
    }
  }
}

}  // namespace

// With few channels, gathering costs more than the product.
bool SuitsPatches(const Geometry& g) {
  return !HasAvx512() && g.groups == 1 && g.in_channels >= 16;
}

void CorrelatePatches(const Geometry& g, Activation input, const float* gradient, float* out,
                      const Workers& workers) {
  // Threads share the kernel's rows. If those are too few, they share pixels and sum afterwards.
  const int64_t rows = g.kernel_rows(), slabs = CeilDiv(g.out_pixels(), kPixels);
  const int64_t width = std::min(rows, CeilDiv(rows, 16 * CeilDiv(rows, kColumns)) * 16);
  const int64_t blocks = CeilDiv(rows, width);
  const int64_t shares = std::min(slabs, CeilDiv(4 * workers.threads(), blocks));
  const Buffer partials = Buffer::OfFloats((shares - 1) * g.kernel_size());
  const auto total_of = [&](int64_t share) {
    return share ? partials.floats() + (share - 1) * g.kernel_size() : out;
  };
  workers.For(blocks * shares, [&](int64_t task) {
    const int64_t share = task / blocks, first = slabs * share / shares;
    const Span columns = {task % blocks * width, std::min(width, rows - task % blocks * width)};
    const Buffer codes(kPixels * width), patches = Buffer::OfFloats(kPixels * width);
    for (int64_t slab = first; slab < slabs * (share + 1) / shares; ++slab) {
      const Span pixels = {slab * kPixels, std::min(kPixels, g.out_pixels() - slab * kPixels)};
      if (input.quantized()) {
        const Activation gathered = {static_cast<uint8_t*>(codes.data()), nullptr, input.grid};
        Gather<uint8_t>(g, input.codes, input.grid.zero_point, pixels, columns, gathered.codes);
        Simd::Get().Decode(gathered, pixels.size * columns.size, 1, {patches.data()});
      } else {
        Gather(g, input.values, 0.0f, pixels, columns, patches.floats());
      }
      TransposedProduct(patches.floats(), gradient + pixels.begin * g.out_channels, pixels.size,
                        columns.size, g.out_channels, slab > first,
                        total_of(share) + columns.begin * g.out_channels);
    }
  });
  Chunks(g.kernel_size(), 1).For(workers, [&](Chunk chunk) {
    for (int64_t share = 1; share < shares; ++share) {
      Simd::Get().Accumulate(total_of(share) + chunk.begin, chunk.size, out + chunk.begin);
    }
  });
}

}  // namespace qat
