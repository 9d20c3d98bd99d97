// Loads, stores and loops that hide element types and array tails. Included once per target.
#if defined(QAT_KERNELS_CC_LANES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef QAT_KERNELS_CC_LANES_INL_H_
#undef QAT_KERNELS_CC_LANES_INL_H_
#else
#define QAT_KERNELS_CC_LANES_INL_H_
#endif

#include <type_traits>

#include "hwy/cache_control.h"
#include "hwy/highway.h"
#include "tensors.h"

HWY_BEFORE_NAMESPACE();
namespace qat::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::CappedTag<float, PerChannel::kMaxLanes>;
using Floats = hn::Vec<FloatTag>;
constexpr FloatTag kFloat;
constexpr hn::Rebind<int32_t, FloatTag> kInt;
constexpr int64_t kLanes = hn::MaxLanes(kFloat);

// A lane count is either Whole or a number. Masked memory access is slow, so only tails use it.
struct Whole {};

template <class T, class Count>
HWY_INLINE auto LoadRaw(const T* from, Count count) {
  const hn::Rebind<T, FloatTag> tag;
  if constexpr (std::is_same_v<Count, Whole>) {
    return hn::LoadU(tag, from);
  } else {
    return hn::LoadN(tag, from, count);
  }
}

template <class V, class T, class Count>
HWY_INLINE void StoreRaw(V lanes, T* to, Count count) {
  const hn::Rebind<T, FloatTag> tag;
  if constexpr (std::is_same_v<Count, Whole>) {
    hn::StoreU(lanes, tag, to);
  } else {
    hn::StoreN(lanes, tag, to, count);
  }
}

// bfloat16 is handled as its bits, uint16_t. Lanes past `count` are 0.
template <class T, class Count = Whole>
HWY_INLINE Floats Load(const T* from, Count count = {}) {
  const auto raw = LoadRaw(from, count);
  if constexpr (std::is_same_v<T, float>) {
    return raw;
  } else if constexpr (std::is_same_v<T, uint16_t>) {
    return hn::BitCast(kFloat, hn::ShiftLeft<16>(hn::PromoteTo(kInt, raw)));
  } else {
    return hn::ConvertTo(kFloat, hn::PromoteTo(kInt, raw));
  }
}

// Loads from a long array that is read front to back.
template <class T, class Count>
HWY_INLINE Floats LoadAhead(const T* from, Count count) {
  hwy::Prefetch(from + 1024 / sizeof(T));
  return Load(from, count);
}

template <class Count>
HWY_INLINE void StoreHighHalves(hn::Vec<decltype(kInt)> bits, uint16_t* to, Count count) {
  const hn::Rebind<int16_t, FloatTag> halves;
  StoreRaw(hn::DemoteTo(halves, hn::ShiftRight<16>(bits)), reinterpret_cast<int16_t*>(to), count);
}

template <class T, class Count = Whole>
HWY_INLINE void Store(Floats values, T* to, Count count = {}) {
  if constexpr (std::is_same_v<T, float>) {
    StoreRaw(values, to, count);
  } else if constexpr (std::is_same_v<T, uint16_t>) {
    StoreHighHalves(hn::Add(hn::BitCast(kInt, values), hn::Set(kInt, 0x8000)), to, count);
  } else {
    StoreRaw(hn::DemoteTo(hn::Rebind<T, FloatTag>(), hn::ConvertInRangeTo(kInt, values)), to,
             count);
  }
}

// Stores the nearest value whose lowest bit is `flag`.
template <class T, class Count>
HWY_INLINE void StoreFlagged(Floats values, hn::Mask<FloatTag> flag, T* to, Count count) {
  const auto lowest = hn::Set(kInt, std::is_same_v<T, float> ? 1 : 0x10000);
  const auto bit = hn::IfThenElseZero(hn::RebindMask(kInt, flag), lowest);
  const auto even = hn::AndNot(lowest, hn::Add(hn::BitCast(kInt, values), hn::Xor(lowest, bit)));
  if constexpr (std::is_same_v<T, float>) {
    StoreRaw(hn::BitCast(kFloat, hn::Or(even, bit)), to, count);
  } else {
    StoreHighHalves(hn::Or(even, bit), to, count);
  }
}

// Zeroes the lanes of `values` whose flag is clear in `flagged`, which was loaded from a T array.
template <class T>
HWY_INLINE Floats WhereFlagged(Floats flagged, Floats values) {
  const auto lowest = hn::Set(kInt, std::is_same_v<T, float> ? 1 : 0x10000);
  const auto flag = hn::TestBit(hn::BitCast(kInt, flagged), lowest);
  return hn::IfThenElseZero(hn::RebindMask(kFloat, flag), values);
}

HWY_INLINE Floats ZeroTail(Floats values, Whole) { return values; }
HWY_INLINE Floats ZeroTail(Floats values, int64_t count) {
  return hn::IfThenElseZero(hn::FirstN(kFloat, count), values);
}

// Calls body(offset, offset into PerChannel tables of that period, lane count) over an array.
template <class Body>
HWY_INLINE void ForLanes(int64_t size, int64_t period, Body body) {
  int64_t i = 0, channel = 0;
  for (; i + kLanes <= size; i += kLanes) {
    body(i, channel, Whole());
    channel += kLanes;
    if (channel >= period) channel -= period;
  }
  if (i < size) body(i, channel, size - i);
}

template <class Body>
HWY_INLINE void ForLanes(int64_t size, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) body(i, Whole());
  if (i < size) body(i, size - i);
}

template <class Body>
HWY_INLINE void Typed(Reals array, Body body) {
  array.bfloat16 ? body(static_cast<uint16_t*>(array.data)) : body(static_cast<float*>(array.data));
}

template <class Body>
HWY_INLINE void Typed(Activation array, Body body) {
  array.quantized() ? body(array.codes) : body(array.values);
}

}  // namespace qat::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // QAT_KERNELS_CC_LANES_INL_H_
