#include "simd.h"

#include <cstdlib>
#include <stdexcept>
#include <string>

// Newer AVX-512 flavours add nothing that these loops use.
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE2 | HWY_EMU128 | HWY_SCALAR))
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "simd.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "lanes-inl.h"

// Bodies capture by value: a byte store may alias anything, so references would be reloaded.
#define QAT_INLINE __attribute__((always_inline)) HWY_ATTR

HWY_BEFORE_NAMESPACE();
namespace qat::HWY_NAMESPACE {
namespace {

// Two running sums per channel, laid out like PerChannel tables.
class ChannelSums {
 public:
  explicit ChannelSums(int64_t channels)
      : channels_(channels),
        period_(PerChannel::Period(channels)),
        length_(period_ + PerChannel::kMaxLanes),
        tables_(2 * length_) {}

  int64_t period() const { return period_; }
  float* first() { return tables_.data(); }
  float* second() { return tables_.data() + length_; }

  void WriteTo(double* sums) const {
    std::fill_n(sums, 2 * channels_, 0.0);
    for (int64_t table = 0; table < 2; ++table) {
      for (int64_t start = 0; start < length_; start += channels_) {
        const float* from = tables_.data() + table * length_ + start;
        const int64_t count = std::min(channels_, length_ - start);
        for (int64_t c = 0; c < count; ++c) sums[table * channels_ + c] += from[c];
      }
    }
  }

 private:
  int64_t channels_, period_, length_;
  std::vector<float> tables_;
};

template <class Out, class Saved>
Extent FinishAs(const float* in, int64_t size, const Epilogue& e, Grid grid, Out* out, Saved* saved,
                int8_t* errors) {
  const float *sign = e.sign.data(), *shift = e.shift.data(), *gain = e.gain.data();
  const float *offset = e.offset.data(), *center = e.center.data();
  const float* inverse_deviation = e.inverse_deviation.data();
  const Floats low = hn::Set(kFloat, e.low), high = hn::Set(kFloat, e.high);
  const Floats zero_point = hn::Set(kFloat, grid.zero_point), zero = hn::Zero(kFloat);
  const Floats top_code = hn::Set(kFloat, grid.top_code);
  Floats least = zero, most = zero, poison = zero;
  ForLanes(
      size, e.gain.period(), [=, &least, &most, &poison](int64_t i, int64_t c, auto n) QAT_INLINE {
        const Floats a = LoadAhead(in + i, n);
        const Floats shifted = hn::MulAdd(a, Load(sign + c), Load(shift + c));
        const Floats linear = ZeroTail(hn::MulAdd(shifted, Load(gain + c), Load(offset + c)), n);
        poison = hn::Or(poison, hn::Sub(linear, linear));  // NaN unless finite.
        const Floats t = hn::Min(hn::Max(linear, low), high);
        least = hn::Min(least, t);
        most = hn::Max(most, t);
        auto passes = hn::And(hn::Gt(linear, low), hn::Lt(linear, high));
        if constexpr (std::is_same_v<Out, float>) {
          Store(t, out + i, n);
        } else {
          const Floats code = hn::Add(hn::Round(t), zero_point);
          const Floats clipped = hn::Min(hn::Max(code, zero), top_code);
          passes = hn::And(passes, hn::Eq(code, clipped));
          Store(clipped, out + i, n);
          if (errors) {
            // A value beyond the grid is at least a whole code beyond, which saturates.
            const Floats rounding =
                hn::Round(hn::Mul(hn::Sub(hn::Round(t), t), hn::Set(kFloat, 128)));
            const Floats error = hn::MulAdd(hn::Sub(code, clipped), hn::Set(kFloat, 256), rounding);
            Store(hn::Clamp(error, hn::Set(kFloat, -kClipped), hn::Set(kFloat, kClipped)),
                  errors + i, n);
          }
        }
        if (!saved) return;
        const Floats normalised =
            hn::Mul(hn::Sub(a, Load(center + c)), Load(inverse_deviation + c));
        StoreFlagged(normalised, passes, saved + i, n);
      });
  return {hn::ReduceMin(kFloat, least), hn::ReduceMax(kFloat, most),
          hn::AllTrue(kFloat, hn::Eq(poison, zero))};
}

// Calls body(0) .. body(kCount - 1) unrolled, which keeps arrays of vectors in registers.
template <int kCount, class Body>
HWY_INLINE void Unrolled(Body body) {
  if constexpr (kCount > 1) Unrolled<kCount - 1>(body);
  body(kCount - 1);
}

// Several pixels at once share each load of weights and hide the multiply-add's latency.
template <int kPixels>
void ApplyTapsTo(const Tap* taps, int64_t count, int64_t first, int64_t channels, int64_t stride,
                 float* out, int64_t out_stride) {
  ForLanes(channels, [=](int64_t c, auto n) QAT_INLINE {
    Floats sums[kPixels];
    Unrolled<kPixels>([&](int p) QAT_INLINE { sums[p] = hn::Zero(kFloat); });
    for (int64_t t = 0; t < count; ++t) {
      const Floats weights = Load(taps[t].weights + c);
      const float* pixels = taps[t].pixels + first * stride + c;
      Unrolled<kPixels>([&](int p) QAT_INLINE {
        sums[p] = hn::MulAdd(Load(pixels + p * stride), weights, sums[p]);
      });
    }
    Unrolled<kPixels>([&](int p)
                          QAT_INLINE { Store(sums[p], out + (first + p) * out_stride + c, n); });
  });
}

template <int kTaps>
void CorrelateSome(const Tap* taps, int64_t pixels, int64_t channels, int64_t stride,
                   const float* gradient) {
  for (int64_t c = 0; c < channels; c += kLanes) {
    Floats sums[kTaps];
    Unrolled<kTaps>([&](int t) QAT_INLINE { sums[t] = hn::Zero(kFloat); });
    for (int64_t p = 0; p < pixels; ++p) {
      const Floats g = Load(gradient + p * channels + c);
      Unrolled<kTaps>([&](int t) QAT_INLINE {
        sums[t] = hn::MulAdd(Load(taps[t].pixels + p * stride + c), g, sums[t]);
      });
    }
    Unrolled<kTaps>([&](int t) QAT_INLINE {
      Store(hn::Add(Load(taps[t].weights + c), sums[t]), taps[t].weights + c);
    });
  }
}

class Loops final : public Simd {
 public:
  const char* name() const override {
    return HWY_TARGET == HWY_AVX3 ? "avx512" : HWY_TARGET == HWY_AVX2 ? "avx2" : "sse2";
  }

  void Decode(Activation in, int64_t size, float factor, Reals out) const override {
    const Floats zero_point = hn::Set(kFloat, in.grid.zero_point), times = hn::Set(kFloat, factor);
    Typed(in, [=](auto* from) QAT_INLINE {
      Typed(out, [=](auto* to) QAT_INLINE {
        ForLanes(size, [=](int64_t i, auto n) QAT_INLINE {
          Store(hn::Mul(hn::Sub(LoadAhead(from + i, n), zero_point), times), to + i, n);
        });
      });
    });
  }

  void Convert(Reals in, int64_t size, Reals out) const override {
    Typed(in, [=](auto* from) QAT_INLINE {
      Typed(out, [=](auto* to) QAT_INLINE {
        ForLanes(size, [=](int64_t i, auto n) QAT_INLINE { Store(Load(from + i, n), to + i, n); });
      });
    });
  }

  void Accumulate(const float* in, int64_t size, float* total) const override {
    ForLanes(size, [=](int64_t i, auto n) QAT_INLINE {
      Store(hn::Add(Load(total + i, n), Load(in + i, n)), total + i, n);
    });
  }

  void Multiply(const float* in, const PerChannel& factors, int64_t size,
                float* out) const override {
    const float* factor = factors.data();
    ForLanes(size, factors.period(), [=](int64_t i, int64_t c, auto n) QAT_INLINE {
      Store(hn::Mul(LoadAhead(in + i, n), Load(factor + c)), out + i, n);
    });
  }

  void Sum(Activation a, Activation b, int64_t size, SumRatios r, float* out) const override {
    const Floats a_zero = hn::Set(kFloat, a.grid.zero_point), a_ratio = hn::Set(kFloat, r.a_ratio);
    const Floats b_zero = hn::Set(kFloat, b.grid.zero_point), b_ratio = hn::Set(kFloat, r.b_ratio);
    const auto a_multiplier = hn::Set(kInt, r.a_multiplier);
    const auto b_multiplier = hn::Set(kInt, r.b_multiplier);
    const auto half = hn::Set(kInt, (1 << r.shift) >> 1);
    const Floats slack = hn::Set(kFloat, 0.499f);
    Typed(a, [=](auto* first) QAT_INLINE {
      Typed(b, [=](auto* second) QAT_INLINE {
        ForLanes(size, [=](int64_t i, auto n) QAT_INLINE {
          const Floats x = hn::Sub(LoadAhead(first + i, n), a_zero);
          const Floats y = hn::Sub(LoadAhead(second + i, n), b_zero);
          Floats sum = hn::Add(hn::Mul(x, a_ratio), hn::Mul(y, b_ratio));
          if (r.shift) {
            const auto fixed =
                hn::MulAdd(hn::ConvertInRangeTo(kInt, x), a_multiplier,
                           hn::MulAdd(hn::ConvertInRangeTo(kInt, y), b_multiplier, half));
            const Floats code = hn::ConvertTo(kFloat, hn::ShiftRightSame(fixed, r.shift));
            sum = hn::Min(hn::Max(sum, hn::Sub(code, slack)), hn::Add(code, slack));
          }
          Store(sum, out + i, n);
        });
      });
    });
  }

  void SumRows(const float* a, const float* b, int64_t size, int64_t width,
               RowPair* sums) const override {
    for (int64_t row = 0; row < size; row += width) {
      Floats products = hn::Zero(kFloat), total = products;
      ForLanes(width, [=, &products, &total](int64_t i, auto n) QAT_INLINE {
        const Floats x = Load(a + row + i, n);
        products = hn::MulAdd(x, Load(b + row + i, n), products);
        total = hn::Add(total, x);
      });
      *sums++ = {hn::ReduceSum(kFloat, products), hn::ReduceSum(kFloat, total)};
    }
  }

  void ScaleRows(const float* in, int64_t size, int64_t width, const RowPair* terms,
                 Reals out) const override {
    for (int64_t row = 0; row < size; row += width, ++terms) {
      const Floats factor = hn::Set(kFloat, terms->first), offset = hn::Set(kFloat, terms->second);
      Typed(out + row, [=](auto* to) QAT_INLINE {
        ForLanes(width, [=](int64_t i, auto n) QAT_INLINE {
          Store(hn::MulAdd(Load(in + row + i, n), factor, offset), to + i, n);
        });
      });
    }
  }

  CodeRange Translate(const uint8_t* codes, int64_t size, const uint8_t* table,
                      uint8_t* out) const override {
    const hn::ScalableTag<uint8_t> bytes;
    const int64_t lanes = hn::Lanes(bytes);
    auto least = hn::Set(bytes, 255), most = hn::Zero(bytes);
    int64_t i = 0;
    // SSE2 has no byte shuffle. A shuffle reads 16 entries, and gives 0 for an index above 127.
    for (; HWY_TARGET < HWY_SSE2 && i + lanes <= size; i += lanes) {
      auto code = hn::LoadU(bytes, codes + i), result = hn::Zero(bytes);
      least = hn::Min(least, code);
      most = hn::Max(most, code);
      Unrolled<16>([&](int row) QAT_INLINE {
        const auto index = hn::SaturatedAdd(code, hn::Set(bytes, 112));
        result =
            hn::Or(result, hn::TableLookupBytesOr0(hn::LoadDup128(bytes, table + 16 * row), index));
        code = hn::Sub(code, hn::Set(bytes, 16));
      });
      hn::StoreU(result, bytes, out + i);
    }
    CodeRange range = {hn::ReduceMin(bytes, least), hn::ReduceMax(bytes, most)};
    for (; i < size; ++i) {
      range = {std::min<int>(range.low, codes[i]), std::max<int>(range.high, codes[i])};
      out[i] = table[codes[i]];
    }
    return range;
  }

  void MultiplyBySlopes(Reals dy, const float* slopes, int64_t size, Reals out) const override {
    Typed(dy, [=](auto* from) QAT_INLINE {
      ForLanes(size, [=](int64_t i, auto n) QAT_INLINE {
        const Floats product = hn::Mul(LoadAhead(from + i, n), Load(slopes + i, n));
        Store(product, static_cast<decltype(from)>(out.data) + i, n);
      });
    });
  }

  void Magnitudes(const float* in, int64_t size, int64_t channels, float* largest) const override {
    std::fill_n(largest, channels, 0.0f);
    for (const float* row = in; row < in + size; row += channels) {
      ForLanes(channels, [=](int64_t c, auto n) QAT_INLINE {
        // As integers, the bits of magnitudes sort like the numbers, with NaN on top.
        const auto bits = hn::Max(hn::BitCast(kInt, hn::Abs(LoadAhead(row + c, n))),
                                  hn::BitCast(kInt, Load(largest + c, n)));
        Store(hn::BitCast(kFloat, bits), largest + c, n);
      });
    }
  }

  void RoundWeights(const float* in, int64_t size, const PerChannel& inverse_step, float top_code,
                    int8_t* codes) const override {
    const float* factor = inverse_step.data();
    const Floats top = hn::Set(kFloat, top_code);
    ForLanes(size, inverse_step.period(), [=](int64_t i, int64_t c, auto n) QAT_INLINE {
      const Floats code = hn::Round(hn::Mul(LoadAhead(in + i, n), Load(factor + c)));
      Store(hn::Min(hn::Max(code, hn::Neg(top)), top), codes + i, n);
    });
  }

  void Moments(const float* in, int64_t size, int64_t channels, double* sums) const override {
    // Measuring from the first pixel keeps float32 sums accurate when the mean dwarfs the spread.
    const PerChannel origins(in, channels);
    ChannelSums partial(channels);
    const float* origin = origins.data();
    float *sum = partial.first(), *squares = partial.second();
    ForLanes(size, partial.period(), [=](int64_t i, int64_t c, auto n) QAT_INLINE {
      const Floats x = ZeroTail(hn::Sub(LoadAhead(in + i, n), Load(origin + c)), n);
      Store(hn::Add(Load(sum + c), x), sum + c);
      Store(hn::MulAdd(x, x, Load(squares + c)), squares + c);
    });
    partial.WriteTo(sums);
    const double pixels = size / channels;
    for (int64_t c = 0; c < channels; ++c) {
      sums[channels + c] += in[c] * (2 * sums[c] + pixels * in[c]);
      sums[c] += pixels * in[c];
    }
  }

  Extent Finish(const float* in, int64_t size, const Epilogue& epilogue, Activation out,
                Reals saved, int8_t* errors) const override {
    Extent extent;
    Typed(out, [&](auto* to) QAT_INLINE {
      Typed(saved, [&](auto* kept) QAT_INLINE {
        extent = FinishAs(in, size, epilogue, out.grid, to, kept, errors);
      });
    });
    return extent;
  }

  RangeSums SumByError(Reals dy, const int8_t* errors, int64_t size) const override {
    const Floats clipped = hn::Set(kFloat, kClipped);
    Floats rounded = hn::Zero(kFloat), above = rounded, below = rounded;
    Typed(dy, [&](auto* from) QAT_INLINE {
      ForLanes(size, [=, &rounded, &above, &below](int64_t i, auto n) QAT_INLINE {
        const Floats g = LoadAhead(from + i, n), error = LoadAhead(errors + i, n);
        rounded =
            hn::MulAdd(g, hn::IfThenElseZero(hn::Lt(hn::Abs(error), clipped), error), rounded);
        above = hn::Add(above, hn::IfThenElseZero(hn::Eq(error, clipped), g));
        below = hn::Add(below, hn::IfThenElseZero(hn::Eq(error, hn::Neg(clipped)), g));
      });
    });
    return {hn::ReduceSum(kFloat, rounded) / 128, hn::ReduceSum(kFloat, above),
            hn::ReduceSum(kFloat, below)};
  }

  void GradientSums(Reals dy, Reals saved, int64_t size, int64_t channels,
                    double* sums) const override {
    ChannelSums partial(channels);
    float *sum = partial.first(), *products = partial.second();
    const int64_t period = partial.period();
    Typed(dy, [=](auto* from) QAT_INLINE {
      using T = std::remove_pointer_t<decltype(from)>;
      const T* kept = static_cast<T*>(saved.data);
      ForLanes(size, period, [=](int64_t i, int64_t c, auto n) QAT_INLINE {
        const Floats normalised = LoadAhead(kept + i, n);
        const Floats g = WhereFlagged<T>(normalised, LoadAhead(from + i, n));
        Store(hn::Add(Load(sum + c), g), sum + c);
        Store(hn::MulAdd(g, normalised, Load(products + c)), products + c);
      });
    });
    partial.WriteTo(sums);
  }

  void Backpropagate(Reals dy, Reals saved, int64_t size, const EpilogueGradient& e,
                     Reals out) const override {
    const float *gain = e.gain.data(), *shift = e.shift.data(), *slope = e.slope.data();
    const int64_t period = e.gain.period();
    Typed(dy, [=](auto* from) QAT_INLINE {
      using T = std::remove_pointer_t<decltype(from)>;
      const T* kept = static_cast<T*>(saved.data);
      Typed(out, [=](auto* to) QAT_INLINE {
        ForLanes(size, period, [=](int64_t i, int64_t c, auto n) QAT_INLINE {
          const Floats normalised = LoadAhead(kept + i, n);
          const Floats g = WhereFlagged<T>(normalised, LoadAhead(from + i, n));
          const Floats correction = hn::MulAdd(normalised, Load(slope + c), Load(shift + c));
          Store(hn::MulSub(g, Load(gain + c), correction), to + i, n);
        });
      });
    });
  }

  void Largest(Activation in, const Candidate* window, int64_t count, int64_t channels,
               Activation out, uint8_t* winners) const override {
    const Floats zero = hn::Set(kFloat, in.grid.zero_point);
    Typed(in, [=](auto* from) QAT_INLINE {
      Typed(out, [=](auto* to) QAT_INLINE {
        ForLanes(channels, [=](int64_t c, auto n) QAT_INLINE {
          Floats best = hn::Neg(hn::Inf(kFloat)), winner = hn::Zero(kFloat);
          for (const Candidate* one = window; one < window + count; ++one) {
            const Floats value = one->offset < 0 ? zero : Load(from + one->offset + c, n);
            winner = hn::IfThenElse(hn::Gt(value, best), hn::Set(kFloat, one->position), winner);
            best = hn::Max(best, value);
          }
          Store(best, to + c, n);
          Store(winner, winners + c, n);
        });
      });
    });
  }

  void SumWhereWon(Reals dy, const uint8_t* winners, const Candidate* windows, int64_t count,
                   int64_t channels, Reals out) const override {
    Typed(dy, [=](auto* from) QAT_INLINE {
      ForLanes(channels, [=](int64_t c, auto n) QAT_INLINE {
        Floats sum = hn::Zero(kFloat);
        for (const Candidate* one = windows; one < windows + count; ++one) {
          const auto won =
              hn::Eq(Load(winners + one->offset + c, n), hn::Set(kFloat, one->position));
          sum = hn::Add(sum, hn::IfThenElseZero(won, Load(from + one->offset + c, n)));
        }
        Store(sum, static_cast<decltype(from)>(out.data) + c, n);
      });
    });
  }

  void ApplyTaps(const Tap* taps, int64_t count, int64_t pixels, int64_t channels, int64_t stride,
                 float* out, int64_t out_stride) const override {
    // Seven divides the widths of most networks. The last block overlaps the one before it.
    const int64_t block = pixels >= 7 ? 7 : pixels >= 3 ? 3 : 1;
    const auto apply = block == 7 ? ApplyTapsTo<7> : block == 3 ? ApplyTapsTo<3> : ApplyTapsTo<1>;
    for (int64_t p = 0; p < pixels; p += block) {
      apply(taps, count, std::min(p, pixels - block), channels, stride, out, out_stride);
    }
  }

  void CorrelateTaps(const Tap* taps, int64_t count, int64_t pixels, int64_t channels,
                     int64_t stride, const float* gradient) const override {
    for (; count >= 9; count -= 9, taps += 9) {
      CorrelateSome<9>(taps, pixels, channels, stride, gradient);
    }
    for (; count >= 3; count -= 3, taps += 3) {
      CorrelateSome<3>(taps, pixels, channels, stride, gradient);
    }
    for (; count >= 1; --count, ++taps) CorrelateSome<1>(taps, pixels, channels, stride, gradient);
  }
};

const Simd* Instance() {
  static Loops loops;
  return &loops;
}

}  // namespace
}  // namespace qat::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace qat {

// Highway's own override would also change what TensorFlow dispatches to.
const Simd& Simd::Get() {
  static const Simd* const chosen = [] {
    const char* variable = std::getenv("QAT_MAX_ISA");
    const std::string limit = variable && *variable ? variable : "avx512";
    if (limit != "avx512" && limit != "avx2" && limit != "sse2") {
      throw std::invalid_argument("QAT_MAX_ISA is '" + limit + "'; use avx512, avx2 or sse2");
    }
    const int64_t supported = hwy::SupportedTargets();
    if (limit == "avx512" && (supported & HWY_AVX3)) return N_AVX3::Instance();
    if (limit != "sse2" && (supported & HWY_AVX2)) return N_AVX2::Instance();
    return HWY_STATIC_DISPATCH(Instance)();
  }();
  return *chosen;
}

}  // namespace qat
#endif  // HWY_ONCE
