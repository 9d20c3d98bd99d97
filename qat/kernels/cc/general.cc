// Every convolution but the plain depthwise one, on oneDNN.
//
// A pointwise convolution with a small kernel is bound by memory traffic, so it is cut into tiles
// of pixels that one thread carries from codes to codes. Any other is a single tile that all
// threads share.
#include <cstring>
#include <vector>

#include "convolution.h"
#include "patch_gemm.h"
#include "primitives.h"
#include "simd.h"

namespace qat {
namespace {

constexpr int64_t kLargestTiledKernel = 65536;
constexpr int64_t kTileElements = 49152;  // Inputs plus outputs, to fit in L2 with the kernel.

Geometry AsRow(Geometry geometry, int64_t pixels) {
  geometry.batch = 1;
  geometry.y = geometry.x = {};
  geometry.x.in = geometry.x.out = pixels;
  return geometry;
}

Geometry TileOf(const Geometry& g) {
  if (!g.y.pointwise() || !g.x.pointwise()) return g;
  const int64_t fitting = kTileElements / (g.in_channels + g.out_channels) / 48 * 48;
  const int64_t pixels = std::clamp<int64_t>(fitting, 144, 1536);
  const bool tiled = g.kernel_size() <= kLargestTiledKernel && g.in_pixels() >= 12 * pixels;
  return AsRow(g, tiled ? pixels : g.in_pixels());
}

class General final : public Convolution {
 public:
  General(const Geometry& geometry, Activation input, Weights weights, const Workers& workers)
      : tile_(TileOf(geometry)),
        in_tiles_(geometry.in_pixels(), geometry.in_channels, tile_.in_pixels()),
        out_tiles_(geometry.out_pixels(), geometry.out_channels, tile_.out_pixels()),
        in_size_(tile_.in_pixels() * tile_.in_channels),
        out_size_(tile_.out_pixels() * tile_.out_channels),
        tiles_(out_tiles_.count()),
        input_(input),
        weights_(weights),
        workers_(workers),
        inner_(tiles_ > 1 ? Workers() : workers) {}

  int64_t chunks() const override {
    return tiles_ > 1 ? tiles_ : Chunks(tile_.out_pixels(), tile_.out_channels).count();
  }

  void Forward(float* kept, const Sink& sink) const override {
    const auto primitive = Get(
        Pass::kForward, input_.quantized() ? ExactArithmetic(weights_.bits) : Arithmetic::kFloat32);
    const Buffer packed = primitive->Pack(weights_, workers_);
    workers_.ForGroups(tiles_, [&](int64_t, int64_t begin, int64_t end) {
      const Buffer scratch(primitive->scratch_bytes());
      Buffer decoded, spare;
      for (int64_t i = begin; i < end; ++i) {
        const Chunk tile = out_tiles_[i];
        const bool in_place = kept && tile.size == out_size_;
        if (!in_place && !spare.data()) spare = Buffer::OfFloats(out_size_);
        float* out = in_place ? kept + tile.begin : spare.floats();
        primitive->Run(Input(*primitive, i, decoded), packed.data(), out, input_.grid.zero_point,
                       scratch.data(), inner_);
        if (kept && !in_place) std::copy_n(out, tile.size, kept + tile.begin);
        if (tiles_ > 1) {
          sink(tile, out);
        } else {
          Split(tile.size, tile_.out_channels,
                [&](Chunk chunk) { sink(chunk, out + chunk.begin); });
        }
      }
    });
  }

  void Backward(const GradientSource& source, Reals input_gradient,
                float* weight_gradient) const override {
    const bool narrow = input_gradient.bfloat16 && HasBfloat16();
    const bool by_patches = weight_gradient && tiles_ == 1 && SuitsPatches(tile_);
    const auto get = [&](Arithmetic arithmetic) {
      return std::pair(
          input_gradient ? Get(Pass::kInputGradient, arithmetic) : nullptr,
          weight_gradient && !by_patches ? Get(Pass::kWeightGradient, arithmetic) : nullptr);
    };
    // Both passes read one copy of the gradient, so they must agree on its type.
    auto passes = get(narrow ? Arithmetic::kBfloat16 : Arithmetic::kFloat32);
    const bool bfloat16 = narrow && (!passes.first || passes.first->bfloat16()) &&
                          (!passes.second || passes.second->bfloat16());
    if (narrow && !bfloat16) passes = get(Arithmetic::kFloat32);
    const Primitive *to_input = passes.first.get(), *to_weights = passes.second.get();

    const Buffer packed = to_input ? to_input->Pack(weights_, workers_) : Buffer();
    const size_t partial_bytes = to_weights ? to_weights->packed_bytes() : 0;
    std::vector<Buffer> partials(workers_.Groups(tiles_));
    workers_.ForGroups(tiles_, [&](int64_t group, int64_t begin, int64_t end) {
      const Buffer scratch(std::max(to_input ? to_input->scratch_bytes() : 0,
                                    to_weights ? to_weights->scratch_bytes() : 0));
      const Buffer gradient(out_size_ * (bfloat16 ? 2 : 4));
      const Buffer addend(end - begin > 1 ? partial_bytes : 0);
      Buffer staged;  // First the decoded input, then its gradient.
      partials[group] = Buffer(partial_bytes);
      for (int64_t i = begin; i < end; ++i) {
        Fill({gradient.data(), bfloat16}, out_tiles_[i], out_size_, tile_.out_channels, source);
        if (by_patches) {
          CorrelatePatches(tile_, input_, gradient.floats(), weight_gradient, workers_);
        } else if (to_weights) {
          to_weights->Run(Input(*to_weights, i, staged),
                          (i == begin ? partials[group] : addend).data(), gradient.data(), 0,
                          scratch.data(), inner_);
          if (i > begin) Add(addend, partial_bytes, partials[group]);
        }
        if (!to_input) continue;
        const Chunk tile = in_tiles_[i];
        const Reals target = input_gradient + tile.begin;
        const bool in_place = target.bfloat16 == bfloat16 && tile.size == in_size_;
        const Reals out = in_place ? target : Staging(staged, bfloat16);
        to_input->Run(out.data, packed.data(), gradient.data(), 0, scratch.data(), inner_);
        if (in_place) continue;
        Split(tile.size, tile_.in_channels, [&](Chunk chunk) {
          simd_.Convert(out + chunk.begin, chunk.size, target + chunk.begin);
        });
      }
    });
    if (!to_weights) return;
    for (size_t i = 1; i < partials.size(); ++i) Add(partials[i], partial_bytes, partials[0]);
    to_weights->UnpackGradient(partials[0].data(), weight_gradient, workers_);
  }

 private:
  std::shared_ptr<const Primitive> Get(Pass pass, Arithmetic arithmetic) const {
    return Primitive::Get(pass, tile_, arithmetic, inner_.threads());
  }

  void Add(const Buffer& addend, size_t bytes, const Buffer& total) const {
    simd_.Accumulate(addend.floats(), bytes / sizeof(float), total.floats());
  }

  // Spreads work on one tile over the threads that share it.
  void Split(int64_t size, int64_t channels, const std::function<void(Chunk)>& task) const {
    Chunks(size / channels, channels).For(inner_, task);
  }

  // Zeros complete a short last tile, so that one primitive serves for all.
  void Fill(Reals out, Chunk tile, int64_t full_size, int64_t channels,
            const GradientSource& source) const {
    Split(tile.size, channels,
          [&](Chunk chunk) { source(tile.begin + chunk.begin, chunk.size, out + chunk.begin); });
    std::memset((out + tile.size).data, 0, (full_size - tile.size) * out.element_size());
  }

  Reals Staging(Buffer& buffer, bool bfloat16) const {
    if (!buffer.data()) buffer = Buffer(in_size_ * (bfloat16 ? 2 : 4));
    return {buffer.data(), bfloat16};
  }

  // A tile of the input in the primitive's type, in `staged` if it takes a copy.
  void* Input(const Primitive& primitive, int64_t index, Buffer& staged) const {
    const Chunk tile = in_tiles_[index];
    const Activation from = input_ + tile.begin;
    const bool int8 = primitive.arithmetic() == Arithmetic::kInt8;
    if (tile.size == in_size_ && int8) return from.codes;
    if (tile.size == in_size_ && !from.quantized() && !primitive.bfloat16()) return from.values;
    const Reals out = Staging(staged, primitive.bfloat16());
    if (int8) {
      std::fill_n(std::copy_n(from.codes, tile.size, static_cast<uint8_t*>(out.data)),
                  in_size_ - tile.size, 0);
    } else {
      Fill(out, tile, in_size_, tile_.in_channels, [&](int64_t begin, int64_t size, Reals to) {
        simd_.Decode(input_ + begin, size, 1, to);
      });
    }
    return out.data;
  }

  const Simd& simd_ = Simd::Get();
  const Geometry tile_;
  const Chunks in_tiles_, out_tiles_;
  const int64_t in_size_, out_size_, tiles_;
  const Activation input_;
  const Weights weights_;
  const Workers& workers_;
  const Workers inner_;
};

}  // namespace

std::unique_ptr<Convolution> MakeGeneral(const Geometry& geometry, Activation input,
                                         Weights weights, const Workers& workers) {
  return std::make_unique<General>(geometry, input, weights, workers);
}

}  // namespace qat
