// A transposed convolution is the input gradient of its mirror image, and the other way round.
#include "convolution.h"
#include "primitives.h"
#include "simd.h"

namespace qat {
namespace {

Geometry Mirror(Geometry g) {
  std::swap(g.in_channels, g.out_channels);
  std::swap(g.y.in, g.y.out);
  std::swap(g.x.in, g.x.out);
  g.transposed = 0;
  g.outputs_first = 1;
  return g;
}

class Transposed final : public Convolution {
 public:
  Transposed(const Geometry& geometry, Activation input, Weights weights, const Workers& workers)
      : geometry_(geometry),
        in_chunks_(geometry.in_pixels(), geometry.in_channels),
        out_chunks_(geometry.out_pixels(), geometry.out_channels),
        input_(input),
        weights_(weights),
        workers_(workers) {}

  int64_t chunks() const override { return out_chunks_.count(); }

  void Forward(float* kept, const Sink& sink) const override {
    const Buffer spare = Buffer::OfFloats(kept ? 0 : out_size());
    float* out = kept ? kept : spare.floats();
    Run(Pass::kInputGradient, out, Decoded().floats());
    out_chunks_.For(workers_, [&](Chunk chunk) { sink(chunk, out + chunk.begin); });
  }

  void Backward(const GradientSource& source, Reals input_gradient,
                float* weight_gradient) const override {
    const Buffer gradient = Buffer::OfFloats(out_size());
    out_chunks_.For(workers_, [&](Chunk chunk) {
      source(chunk.begin, chunk.size, {gradient.floats() + chunk.begin});
    });
    if (weight_gradient) {
      Run(Pass::kWeightGradient, gradient.floats(), Decoded().floats(), weight_gradient);
    }
    if (!input_gradient) return;
    const Buffer result = Buffer::OfFloats(in_size());
    Run(Pass::kForward, gradient.floats(), result.floats());
    in_chunks_.For(workers_, [&](Chunk chunk) {
      Simd::Get().Convert({result.floats() + chunk.begin}, chunk.size,
                          input_gradient + chunk.begin);
    });
  }

 private:
  int64_t in_size() const { return geometry_.in_pixels() * geometry_.in_channels; }
  int64_t out_size() const { return geometry_.out_pixels() * geometry_.out_channels; }

  Buffer Decoded() const {
    Buffer decoded = Buffer::OfFloats(in_size());
    in_chunks_.For(workers_, [&](Chunk chunk) {
      Simd::Get().Decode(input_ + chunk.begin, chunk.size, 1, {decoded.floats() + chunk.begin});
    });
    return decoded;
  }

  // A pass of the mirror image, whose input is the `large` tensor.
  void Run(Pass pass, float* large, float* small, float* weight_gradient = nullptr) const {
    const auto primitive =
        Primitive::Get(pass, Mirror(geometry_), Arithmetic::kFloat32, workers_.threads());
    const Buffer scratch(primitive->scratch_bytes());
    const Buffer packed =
        weight_gradient ? Buffer(primitive->packed_bytes()) : primitive->Pack(weights_, workers_);
    primitive->Run(large, packed.data(), small, 0, scratch.data(), workers_);
    if (weight_gradient) primitive->UnpackGradient(packed.data(), weight_gradient, workers_);
  }

  const Geometry geometry_;
  const Chunks in_chunks_, out_chunks_;
  const Activation input_;
  const Weights weights_;
  const Workers& workers_;
};

}  // namespace

std::unique_ptr<Convolution> MakeTransposed(const Geometry& geometry, Activation input,
                                            Weights weights, const Workers& workers) {
  return std::make_unique<Transposed>(geometry, input, weights, workers);
}

}  // namespace qat
