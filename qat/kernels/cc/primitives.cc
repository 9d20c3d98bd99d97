#include "primitives.h"

#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <tuple>

#include "oneapi/dnnl/dnnl_threadpool.hpp"
#include "trusted.h"

namespace qat {
namespace {

using Desc = dnnl::memory::desc;
using Dims = dnnl::memory::dims;
using Type = dnnl::memory::data_type;
using Layout = dnnl::memory::format_tag;

constexpr size_t kCachedPrimitives = 1024;

const dnnl::engine& Engine() {
  static const auto* engine = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *engine;
}

// One bounded cache for each caller. Changing shapes empty it from time to time.
template <class Value, class Key, class Make>
std::shared_ptr<const Value> Cached(const Key& key, Make make) {
  static auto* cache = new std::map<Key, std::shared_ptr<const Value>>;
  static auto* mutex = new std::mutex;
  {
    const std::lock_guard lock(*mutex);
    if (const auto found = cache->find(key); found != cache->end()) return found->second;
  }
  const auto value = std::make_shared<const Value>(make());
  const std::lock_guard lock(*mutex);
  if (cache->size() >= kCachedPrimitives) cache->clear();
  return (*cache)[key] = value;
}

bool Has(dnnl::cpu_isa isa) {
  const auto bits = static_cast<unsigned>(isa);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & bits) == bits;
}

// oneDNN plans for as many threads as this thread-local setting says.
class ScopedConcurrency {
 public:
  explicit ScopedConcurrency(int threads) {
    dnnl_threadpool_interop_get_max_concurrency(&previous_);
    dnnl_threadpool_interop_set_max_concurrency(threads);
  }
  ~ScopedConcurrency() { dnnl_threadpool_interop_set_max_concurrency(previous_); }

 private:
  int previous_;
};

class Threadpool final : public dnnl::threadpool_interop::threadpool_iface {
 public:
  explicit Threadpool(const Workers& workers) : workers_(workers) {}

  int get_num_threads() const override { return workers_.threads(); }
  bool get_in_parallel() const override { return in_parallel_; }
  uint64_t get_flags() const override { return 0; }
  void wait() override {}
  void parallel_for(int count, const std::function<void(int, int)>& task) override {
    workers_.For(count, [&](int64_t i) {
      const ScopedConcurrency concurrency(workers_.threads());
      in_parallel_ = true;
      task(i, count);
      in_parallel_ = false;
    });
  }

 private:
  static inline thread_local bool in_parallel_ = false;
  const Workers& workers_;
};

void Execute(const dnnl::primitive& primitive, const std::unordered_map<int, dnnl::memory>& args,
             const Workers& workers) {
  const ScopedConcurrency concurrency(workers.threads());
  Threadpool pool(workers);
  dnnl::stream stream = dnnl::threadpool_interop::make_stream(Engine(), &pool);
  primitive.execute(stream, args);
  stream.wait();
}

void Reorder(const Desc& from_desc, const void* from, const Desc& to_desc, void* to,
             const Workers& workers) {
  const ScopedConcurrency concurrency(workers.threads());
  const dnnl::memory source(from_desc, Engine(), const_cast<void*>(from));
  const dnnl::memory target(to_desc, Engine(), to);
  Execute(dnnl::reorder(source, target), {{DNNL_ARG_FROM, source}, {DNNL_ARG_TO, target}}, workers);
}

Desc KernelDesc(const Geometry& g, Type type, bool plain) {
  Dims dims = {g.out_channels / g.groups, g.in_channels / g.groups, g.y.kernel, g.x.kernel};
  if (g.groups > 1) dims.insert(dims.begin(), g.groups);
  if (!plain) return {dims, type, Layout::any};
  if (!g.outputs_first) return {dims, type, g.groups > 1 ? Layout::hwigo : Layout::hwio};
  const int64_t tap = g.out_channels * g.in_channels;
  return {dims, type, Dims{g.in_channels, 1, g.x.kernel * tap, tap}};
}

// Empty if oneDNN has no kernel for this.
dnnl::primitive_desc Describe(Pass pass, const Geometry& g, Arithmetic arithmetic) {
  const bool int8 = arithmetic == Arithmetic::kInt8;
  const Type real = arithmetic == Arithmetic::kBfloat16 ? Type::bf16 : Type::f32;
  const Desc input({g.batch, g.in_channels, g.y.in, g.x.in}, int8 ? Type::u8 : real, Layout::nhwc);
  const Desc kernel = KernelDesc(g, int8 ? Type::s8 : real, false);
  const Dims out_dims = {g.batch, g.out_channels, g.y.out, g.x.out};
  const Dims strides = {g.y.stride, g.x.stride}, gaps = {g.y.dilation - 1, g.x.dilation - 1};
  const Dims before = {g.y.before, g.x.before}, after = {g.y.after, g.x.after};
  constexpr auto kDirect = dnnl::algorithm::convolution_direct;
  constexpr bool kAllowEmpty = true;

  dnnl::primitive_attr attr;
  attr.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  if (int8) attr.set_zero_points_mask(DNNL_ARG_SRC, 0);
  const auto kind = int8 ? dnnl::prop_kind::forward_inference : dnnl::prop_kind::forward_training;
  const Desc output(out_dims, pass == Pass::kForward ? Type::f32 : real, Layout::nhwc);
  const dnnl::convolution_forward::primitive_desc forward(Engine(), kind, kDirect, input, kernel,
                                                          output, strides, gaps, before, after,
                                                          attr, kAllowEmpty);
  if (pass == Pass::kForward || !forward) return forward;
  if (pass == Pass::kInputGradient) {
    return dnnl::convolution_backward_data::primitive_desc(Engine(), kDirect, input, kernel, output,
                                                           strides, gaps, before, after, forward,
                                                           attr, kAllowEmpty);
  }
  dnnl::convolution_backward_weights::primitive_desc backward(
      Engine(), kDirect, input, KernelDesc(g, Type::f32, false), output, strides, gaps, before,
      after, forward, attr, kAllowEmpty);
  while (backward && !IsTrustedWeightKernel(g, backward.impl_info_str())) {
    if (!backward.next_impl()) return {};
  }
  return backward;
}

}  // namespace

bool HasBfloat16() { return Has(dnnl::cpu_isa::avx512_core_bf16); }

bool HasAvx512() { return Has(dnnl::cpu_isa::avx512_core); }

void TransposedProduct(const float* a, const float* b, int64_t k, int64_t m, int64_t n,
                       bool accumulate, float* out) {
  const Desc left({m, k}, Type::f32, Layout::ba), right({k, n}, Type::f32, Layout::ab);
  const Desc result({m, n}, Type::f32, Layout::ab);
  const auto product = Cached<std::pair<dnnl::matmul, Desc>>(std::tuple(k, m, n, accumulate), [&] {
    const ScopedConcurrency concurrency(1);
    dnnl::primitive_attr attr;
    attr.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    dnnl::post_ops after;
    if (accumulate) after.append_sum();
    attr.set_post_ops(after);
    const dnnl::matmul::primitive_desc desc(Engine(), left, right, result, attr);
    return std::pair(dnnl::matmul(desc), desc.scratchpad_desc());
  });
  const Buffer scratch(product->second.get_size());
  Execute(product->first,
          {{DNNL_ARG_SRC, {left, Engine(), const_cast<float*>(a)}},
           {DNNL_ARG_WEIGHTS, {right, Engine(), const_cast<float*>(b)}},
           {DNNL_ARG_DST, {result, Engine(), out}},
           {DNNL_ARG_SCRATCHPAD, {product->second, Engine(), scratch.data()}}},
          Workers());
}

Arithmetic ExactArithmetic(int weight_bits) {
  // Without VNNI, pairs of products are summed in 16 bits, which only 7-bit weights fit.
  const bool vnni = Has(dnnl::cpu_isa::avx512_core_vnni) || Has(dnnl::cpu_isa::avx2_vnni);
  return vnni || weight_bits <= 7 ? Arithmetic::kInt8 : Arithmetic::kFloat32;
}

std::shared_ptr<const Primitive> Primitive::Get(Pass pass, const Geometry& geometry,
                                                Arithmetic wanted, int threads) {
  static_assert(std::has_unique_object_representations_v<Geometry>);
  const std::string bytes(reinterpret_cast<const char*>(&geometry), sizeof geometry);
  return Cached<Primitive>(std::tuple(pass, bytes, wanted, threads), [&] {
    const ScopedConcurrency concurrency(threads);
    if (!IsTrustedShape(pass, geometry)) wanted = Arithmetic::kFloat32;
    dnnl::primitive_desc desc = Describe(pass, geometry, wanted);
    if (wanted != Arithmetic::kFloat32 && (!desc || std::strstr(desc.impl_info_str(), "ref"))) {
      wanted = Arithmetic::kFloat32;
      desc = Describe(pass, geometry, wanted);
    }
    if (!desc) throw std::invalid_argument("oneDNN has no kernel for this convolution");
    return Primitive(pass, geometry, desc, wanted);
  });
}

Primitive::Primitive(Pass pass, const Geometry& geometry, const dnnl::primitive_desc& desc,
                     Arithmetic arithmetic)
    : pass_(pass),
      geometry_(geometry),
      arithmetic_(arithmetic),
      primitive_(desc),
      input_(pass == Pass::kInputGradient ? desc.diff_src_desc() : desc.src_desc()),
      packed_(pass == Pass::kWeightGradient ? desc.diff_weights_desc() : desc.weights_desc()),
      output_(pass == Pass::kForward ? desc.dst_desc() : desc.diff_dst_desc()),
      scratch_(desc.scratchpad_desc()) {}

Buffer Primitive::Pack(Weights weights, const Workers& workers) const {
  Buffer packed(packed_bytes());
  const Desc plain = KernelDesc(geometry_, weights.codes ? Type::s8 : Type::f32, true);
  const void* from = weights.codes ? static_cast<const void*>(weights.codes) : weights.values;
  Reorder(plain, from, packed_, packed.data(), workers);
  return packed;
}

void Primitive::UnpackGradient(void* packed, float* out, const Workers& workers) const {
  Reorder(packed_, packed, KernelDesc(geometry_, Type::f32, true), out, workers);
}

void Primitive::Run(void* input, void* weights, void* output, int32_t zero_point, void* scratch,
                    const Workers& workers) const {
  std::unordered_map<int, dnnl::memory> args = {
      {pass_ == Pass::kInputGradient ? DNNL_ARG_DIFF_SRC : DNNL_ARG_SRC, {input_, Engine(), input}},
      {pass_ == Pass::kWeightGradient ? DNNL_ARG_DIFF_WEIGHTS : DNNL_ARG_WEIGHTS,
       {packed_, Engine(), weights}},
      {pass_ == Pass::kForward ? DNNL_ARG_DST : DNNL_ARG_DIFF_DST, {output_, Engine(), output}},
      {DNNL_ARG_SCRATCHPAD, {scratch_, Engine(), scratch}}};
  if (arithmetic_ == Arithmetic::kInt8) {
    args[DNNL_ARG_ATTR_ZERO_POINTS | DNNL_ARG_SRC] = {Desc({1}, Type::s32, Layout::a), Engine(),
                                                      &zero_point};
  }
  Execute(primitive_, args, workers);
}

}  // namespace qat
