// Hands TensorFlow's tensors, once checked, to the kernels, which trust their arguments.
#include "look_up.h"
#include "op_call.h"
#include "op_geometry.h"
#include "per_image.h"
#include "per_row.h"
#include "primitives.h"

namespace qat {
namespace {

Bounds ReadBounds(const tf::NodeDef& node) {
  const Bounds bounds = {Attr<float>(node, "low"), Attr<float>(node, "high")};
  Require(bounds.low <= 0 && bounds.high > 0, "the bounds must be low <= 0 < high");
  return bounds;
}

struct QuantizeOp {
  explicit QuantizeOp(const tf::NodeDef& node) : bounds(ReadBounds(node)) {}

  void Run(const Call& call) const {
    call.Produce(call[0].shape(), bounds, {}, [&](const Output& output) {
      return Quantize(Data<float>(call[0]), call[0].NumElements(), output, call.workers);
    });
  }

  Bounds bounds;
};

struct DequantizeOp {
  explicit DequantizeOp(const tf::NodeDef&) {}

  void Run(const Call& call) const {
    const auto [input, shape] = call.ActivationAt(0);
    Dequantize(input, shape.num_elements(), Data<float>(call.Allocate(0, shape)), call.workers);
  }
};

struct AddOp {
  explicit AddOp(const tf::NodeDef& node) : bounds(ReadBounds(node)) {}

  void Run(const Call& call) const {
    const auto a = call.ActivationAt(0), b = call.ActivationAt(4);
    RequireShape(call[b.first.quantized() ? 4 : 5], a.second, "the second addend");
    call.Produce(a.second, bounds, {a.first.grid, b.first.grid}, [&](const Output& output) {
      return Add(a.first, b.first, a.second.num_elements(), output, call.workers);
    });
  }

  Bounds bounds;
};

struct PassGradientOp {
  explicit PassGradientOp(const tf::NodeDef&) {}

  void Run(const Call& call) const {
    RequireShape(call[0], call[1].shape(), "the gradient");
    PassGradient(AsReals(call[0]), AsReals(call[1]), call[0].NumElements(),
                 AsReals(call.Allocate(0, call[0].shape())), call.workers);
  }
};

struct RangeGradientOp {
  explicit RangeGradientOp(const tf::NodeDef&) {}

  void Run(const Call& call) const {
    const int64_t size = call[1].NumElements();
    if (size) RequireShape(call[0], call[1].shape(), "the gradient");
    const RangeSums sums = SumByError(AsReals(call[0]), Data<int8_t>(call[1]), size, call.workers);
    const double values[] = {sums.rounded, sums.above, sums.below};
    std::copy_n(values, 3, Data<float>(call.Allocate(0, {3})));
  }
};

struct LookUpOp {
  explicit LookUpOp(const tf::NodeDef& node) : bounds(ReadBounds(node)) {}

  void Run(const Call& call) const {
    const auto read = call.ActivationAt(0);
    const Activation input = read.first;
    const int64_t size = read.second.num_elements();
    RequireShape(call[4], {kCodes}, "code_results");
    if (!input.quantized()) RequireShape(call[6], read.second, "value_results");
    const auto compute = [&](const Output& output) {
      if (!input.quantized()) return Quantize(Data<float>(call[6]), size, output, call.workers);
      return LookUp(input.codes, size, Data<float>(call[4]), output, call.workers);
    };
    call.Produce(read.second, bounds, {input.grid}, compute, /*saves=*/false);
  }

  Bounds bounds;
};

struct LookUpGradientOp {
  explicit LookUpGradientOp(const tf::NodeDef&) {}

  void Run(const Call& call) const {
    const auto [input, shape] = call.ActivationAt(0);
    RequireShape(call[2], shape, "the gradient");
    RequireShape(call[4], {kCodes}, "code_slopes");
    LookUpGradient(input.quantized() ? input.codes : nullptr, shape.num_elements(),
                   input.quantized() ? Data<float>(call[4]) : input.values, AsReals(call[2]),
                   AsReals(call.Allocate(0, shape)), call.workers);
  }
};

Images ReadImages(const tf::TensorShape& shape) {
  Require(shape.dims() == 4 && shape.dim_size(3) > 0, "the input must have rank 4, and channels");
  return {shape.dim_size(0), shape.dim_size(1) * shape.dim_size(2), shape.dim_size(3)};
}

struct PixelMeansOp {
  explicit PixelMeansOp(const tf::NodeDef&) {}

  void Run(const Call& call) const {
    const auto [input, shape] = call.ActivationAt(0);
    const Images images = ReadImages(shape);
    PixelMeans(images, input, Data<float>(call.Allocate(0, {images.count, images.channels})),
               call.workers);
    std::copy_n(shape.dim_sizes().data(), 4, Data<int32_t>(call.Allocate(1, {4})));
  }
};

struct GateOp {
  explicit GateOp(const tf::NodeDef& node) : bounds(ReadBounds(node)) {}

  void Run(const Call& call) const {
    const auto read = call.ActivationAt(0);
    const Images images = ReadImages(read.second);
    RequireShape(call[4], {images.count, images.channels}, "gains");
    call.Produce(read.second, bounds, {read.first.grid}, [&](const Output& output) {
      return Gate(images, read.first, Data<float>(call[4]), output, call.workers);
    });
  }

  Bounds bounds;
};

struct GateGradientOp {
  explicit GateGradientOp(const tf::NodeDef&) {}

  void Run(const Call& call) const {
    const Images images = ReadImages(call[1].shape());
    RequireShape(call[0], call[1].shape(), "the gradient");
    RequireShape(call[2], {images.count, images.channels}, "gains");
    GateGradient(images, AsReals(call[0]), AsReals(call[1]), Data<float>(call[2]),
                 AsReals(call.Allocate(0, call[0].shape())),
                 Data<float>(call.Allocate(1, call[2].shape())), call.workers);
  }
};

// The activation in an op's first inputs, as rows.
struct RowInput {
  explicit RowInput(const Call& call) {
    std::tie(activation, shape) = call.ActivationAt(0);
    const int last = shape.dims() - 1;
    Require(last >= 0 && shape.dim_size(last) > 0, "the input must have a last axis, not empty");
    rows = {shape.num_elements() / shape.dim_size(last), shape.dim_size(last)};
    pair_shape = shape;
    pair_shape.set_dim(last, 2);
  }

  const RowPair* Pairs(const tf::Tensor& tensor) const {
    RequireShape(tensor, pair_shape, "a pair for each row");
    return Data<RowPair>(tensor);
  }

  Activation activation;
  tf::TensorShape shape, pair_shape;
  Rows rows;
};

struct RowSumsOp {
  explicit RowSumsOp(const tf::NodeDef&) {}

  void Run(const Call& call) const {
    const RowInput x(call);
    RowSums(x.rows, x.activation, Data<RowPair>(call.Allocate(0, x.pair_shape)), call.workers);
  }
};

struct RowSumsGradientOp {
  explicit RowSumsGradientOp(const tf::NodeDef&) {}

  void Run(const Call& call) const {
    const RowInput x(call);
    RowSumsGradient(x.rows, x.activation, x.Pairs(call[2]), AsReals(call.Allocate(0, x.shape)),
                    call.workers);
  }
};

struct RowScaleOp {
  explicit RowScaleOp(const tf::NodeDef& node) : bounds(ReadBounds(node)) {}

  void Run(const Call& call) const {
    const RowInput x(call);
    call.Produce(x.shape, bounds, {x.activation.grid}, [&](const Output& output) {
      return RowScale(x.rows, x.activation, x.Pairs(call[4]), output, call.workers);
    });
  }

  Bounds bounds;
};

struct RowScaleGradientOp {
  explicit RowScaleGradientOp(const tf::NodeDef&) {}

  void Run(const Call& call) const {
    const RowInput x(call);
    RequireShape(call[2], x.shape, "the gradient");
    RequireShape(call[5], x.shape, "saved");
    RowScaleGradient(x.rows, x.activation, x.Pairs(call[4]), AsReals(call[2]), AsReals(call[5]),
                     AsReals(call.Allocate(0, x.shape)),
                     Data<RowPair>(call.Allocate(1, x.pair_shape)), call.workers);
  }
};

struct LayerOp {
  explicit LayerOp(const tf::NodeDef& node)
      : convolution(node),
        bounds(ReadBounds(node)),
        epsilon(Attr<float>(node, "epsilon")),
        per_channel(Attr<bool>(node, "per_channel")),
        unbiased_variance(Attr<bool>(node, "unbiased_variance")),
        expose_convolved(Attr<bool>(node, "expose_convolved")),
        compact(Attr<bool>(node, "compact")) {}

  void Run(const Call& call) const {
    const bool normalised = call[6].NumElements() > 0;
    const auto read = convolution.Read(call, call.Flag(10), call[11]);
    const Layer& layer = read.first;
    Require(normalised || !layer.batch_statistics, "batch_statistics needs batch norm");
    const int64_t channels = layer.geometry.out_channels;
    const auto vector = [&](int input, bool present, const char* name) {
      RequireShape(call[input], {present ? channels : 0}, name);
      return Data<float>(call[input]);
    };
    const Parameters parameters = {vector(5, call[5].NumElements() > 0, "bias"),
                                   vector(6, normalised, "gamma"),
                                   vector(7, normalised, "beta"),
                                   vector(8, normalised, "moving_mean"),
                                   vector(9, normalised, "moving_variance"),
                                   epsilon,
                                   per_channel,
                                   unbiased_variance};
    const Intermediates inner = {
        Data<float>(call.Allocate(6, {channels})), Data<float>(call.Allocate(7, {channels})),
        Data<float>(call.Allocate(10, read.second, expose_convolved && call.Wants(10)))};
    int8_t* codes = Data<int8_t>(call.Allocate(8, call[4].shape(), layer.input.quantized()));
    float* steps = Data<float>(call.Allocate(9, {2, channels}));
    call.Produce(read.second, bounds, {layer.input.grid}, [&](const Output& output) {
      return Forward(layer, parameters, output, {codes, steps, steps + channels}, inner,
                     call.workers);
    });
    Keep(call, layer.input);
  }

  void Keep(const Call& call, Activation input) const {
    if (input.quantized() || !compact || !call.Wants(11)) {
      call.Pass(0, 11);
      call.Pass(1, 12);
      call.Pass(3, 13);
      return;
    }
    uint8_t* codes = Data<uint8_t>(call.Allocate(11, call[1].shape()));
    call.Allocate(12, {0});
    *Data<Grid>(call.Allocate(13, {4})) =
        Compact(input.values, call[1].NumElements(), codes, call.workers);
  }

  ConvolutionAttrs convolution;
  Bounds bounds;
  float epsilon;
  bool per_channel, unbiased_variance, expose_convolved, compact;
};

struct LayerGradientOp {
  explicit LayerGradientOp(const tf::NodeDef& node) : convolution(node) {}

  void Run(const Call& call) const {
    const auto [layer, shape] = convolution.Read(call, call.Flag(8), call[10]);
    const int64_t channels = layer.geometry.out_channels;
    RequireShape(call[2], shape, "the gradient");
    RequireShape(call[5], shape, "saved");
    if (call[6].NumElements()) RequireShape(call[6], call[4].shape(), "weight_codes");
    if (call[9].NumElements()) RequireShape(call[9], shape, "convolved_gradient");
    RequireShape(call[7], {2, channels}, "steps_and_gains");
    float* steps = Data<float>(call[7]);
    const Gradients gradients = {
        AsReals(call.Allocate(0, call.ActivationAt(0).second, call.Wants(0))),
        Data<float>(call.Allocate(1, call[4].shape(), call.Wants(1))),
        Data<float>(call.Allocate(2, {channels})), Data<float>(call.Allocate(3, {channels})),
        Data<float>(call.Allocate(4, {channels}))};
    Backward(layer, {Data<int8_t>(call[6]), steps, steps + channels}, AsReals(call[2]),
             AsReals(call[9]), AsReals(call[5]), gradients, call.workers);
  }

  ConvolutionAttrs convolution;
};

struct MaxPoolOp {
  explicit MaxPoolOp(const tf::NodeDef& node) : window(node) {}

  void Run(const Call& call) const {
    const auto [input, input_shape] = call.ActivationAt(0);
    const auto [geometry, shape] = window.Read(input_shape);
    const Activation output = call.AllocateActivation(shape, input.grid);
    MaxPool(geometry, window.zeros(), input, output, Data<uint8_t>(call.Allocate(3, shape)),
            call.workers);
  }

  PoolAttrs window;
};

struct MaxPoolGradientOp {
  explicit MaxPoolGradientOp(const tf::NodeDef& node) : window(node) {}

  void Run(const Call& call) const {
    const tf::TensorShape input_shape = call.ActivationAt(0).second;
    const auto [geometry, shape] = window.Read(input_shape);
    RequireShape(call[2], shape, "the gradient");
    RequireShape(call[4], shape, "winners");
    MaxPoolGradient(geometry, AsReals(call[2]), Data<uint8_t>(call[4]),
                    AsReals(call.Allocate(0, input_shape)), call.workers);
  }

  PoolAttrs window;
};

#define QAT_REGISTER(name) \
  REGISTER_KERNEL_BUILDER(Name("Qat" #name).Device(tf::DEVICE_CPU), Kernel<name##Op>)

QAT_REGISTER(Quantize);
QAT_REGISTER(Dequantize);
QAT_REGISTER(Add);
QAT_REGISTER(PassGradient);
QAT_REGISTER(RangeGradient);
QAT_REGISTER(LookUp);
QAT_REGISTER(LookUpGradient);
QAT_REGISTER(PixelMeans);
QAT_REGISTER(Gate);
QAT_REGISTER(GateGradient);
QAT_REGISTER(RowSums);
QAT_REGISTER(RowSumsGradient);
QAT_REGISTER(RowScale);
QAT_REGISTER(RowScaleGradient);
QAT_REGISTER(Layer);
QAT_REGISTER(LayerGradient);
QAT_REGISTER(MaxPool);
QAT_REGISTER(MaxPoolGradient);

}  // namespace

// For qat.kernels.library.describe.
extern "C" __attribute__((visibility("default"))) const char* QatDescribe() {
  static std::string text;
  const absl::Status status = StatusOf([] {
    text = absl::StrCat(Simd::Get().name(), ", ",
                        ExactArithmetic(8) == Arithmetic::kInt8 ? "int8" : "float32", " forward, ",
                        HasBfloat16() ? "bfloat16" : "float32", " backward");
  });
  if (!status.ok()) text = status.message();
  return text.c_str();
}

}  // namespace qat
