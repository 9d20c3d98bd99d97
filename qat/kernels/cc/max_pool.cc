#include "max_pool.h"

#include "simd.h"

namespace qat {

void MaxPool(const Geometry& g, Zeros zeros, Activation in, Activation out, uint8_t* winners,
             const Workers& workers) {
  workers.ForGroups(g.batch * g.y.out, [&](int64_t, int64_t begin, int64_t end) {
    std::vector<Candidate> window;
    for (int64_t pixel = begin * g.x.out; pixel < end * g.x.out; ++pixel) {
      const int64_t row = pixel / g.x.out, image = row / g.y.out;
      const int64_t top = row % g.y.out * g.y.stride - g.y.before;
      const int64_t left = pixel % g.x.out * g.x.stride - g.x.before;
      window.clear();
      for (int64_t y = std::max(top, -zeros.top);
           y < std::min(top + g.y.kernel, g.y.in + zeros.bottom); ++y) {
        for (int64_t x = std::max(left, -zeros.left);
             x < std::min(left + g.x.kernel, g.x.in + zeros.right); ++x) {
          const bool inside = y >= 0 && y < g.y.in && x >= 0 && x < g.x.in;
          window.push_back({inside ? ((image * g.y.in + y) * g.x.in + x) * g.in_channels : -1,
                            (y - top) * g.x.kernel + x - left});
        }
      }
      const int64_t at = pixel * g.in_channels;
      Simd::Get().Largest(in, window.data(), window.size(), g.in_channels, out + at, winners + at);
    }
  });
}

void MaxPoolGradient(const Geometry& g, Reals dy, const uint8_t* winners, Reals out,
                     const Workers& workers) {
  // For each input index, the outputs whose window covers it, and its position in that window.
  const auto covering = [](const Axis& axis) {
    std::vector<std::vector<Candidate>> outputs(axis.in);
    for (int64_t i = 0; i < axis.out * axis.kernel; ++i) {
      const int64_t in = i / axis.kernel * axis.stride - axis.before + i % axis.kernel;
      if (in >= 0 && in < axis.in) outputs[in].push_back({i / axis.kernel, i % axis.kernel});
    }
    return outputs;
  };
  const auto rows = covering(g.y), columns = covering(g.x);
  workers.ForGroups(g.batch * g.y.in, [&](int64_t, int64_t begin, int64_t end) {
    std::vector<Candidate> windows;
    for (int64_t row = begin; row < end; ++row) {
      const int64_t image = row / g.y.in, in_y = row % g.y.in;
      for (int64_t in_x = 0; in_x < g.x.in; ++in_x) {
        windows.clear();
        for (const Candidate& y : rows[in_y]) {
          for (const Candidate& x : columns[in_x]) {
            windows.push_back({((image * g.y.out + y.offset) * g.x.out + x.offset) * g.in_channels,
                               y.position * g.x.kernel + x.position});
          }
        }
        Simd::Get().SumWhereWon(dy, winners, windows.data(), windows.size(), g.in_channels,
                                out + (row * g.x.in + in_x) * g.in_channels);
      }
    }
  });
}

}  // namespace qat
