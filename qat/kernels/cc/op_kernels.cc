// Checks TensorFlow's tensors and hands them to the kernels, which trust their arguments.
#include <cmath>
#include <limits>
#include <stdexcept>

#include "layer.h"
#include "memory.h"
#include "primitives.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/platform/threadpool.h"

namespace qat {
namespace {

namespace tf = tensorflow;

// Strides, dilations and paddings up to this cannot overflow any index arithmetic.
constexpr int64_t kLargestAttribute = 1 << 16;

template <class... Parts>
void Require(bool condition, const Parts&... message) {
  if (!condition) throw std::invalid_argument(absl::StrCat(message...));
}

void RequireShape(const tf::Tensor& tensor, const tf::TensorShape& shape, const char* name) {
  if (tensor.shape() == shape) return;
  Require(false, name, " has shape ", tensor.shape().DebugString(), ", not ", shape.DebugString());
}

template <class T>
T Attr(const tf::NodeDef& node, const char* name) {
  T value{};
  const absl::Status status = tf::GetNodeAttr(node, name, &value);
  Require(status.ok(), status.message());
  return value;
}

template <class T>
T* Data(const tf::Tensor& tensor) {
  return tensor.NumElements() ? static_cast<T*>(tensor.data()) : nullptr;
}

Reals AsReals(const tf::Tensor& tensor) {
  return {Data<void>(tensor), tensor.dtype() == tf::DT_BFLOAT16};
}

Grid ReadGrid(const tf::Tensor& tensor) {
  RequireShape(tensor, {4}, "a grid");
  const Grid grid = *Data<Grid>(tensor);
  Require(!(grid.scale <= 0) && grid.zero_point >= 0 && grid.zero_point <= grid.top_code &&
              grid.top_code <= 255,
          "a grid needs a positive scale and 0 <= zero point <= top code <= 255");
  return grid;
}

// One call of an op. Inputs and outputs are numbered as in op_definitions.cc.
class Call {
 public:
  explicit Call(tf::OpKernelContext* context) : context_(context) {
    const auto* pool = context->device()->tensorflow_cpu_worker_threads();
    workers = Workers(pool->num_threads,
                      [pool](std::function<void()> task) { pool->workers->Schedule(task); });
  }

  const tf::Tensor& operator[](int input) const { return context_->input(input); }
  bool Wants(int output) const { return context_->output_required(output); }

  bool Flag(int input) const {
    RequireShape((*this)[input], {}, "batch_statistics");
    return *Data<bool>((*this)[input]);
  }

  std::pair<Activation, tf::TensorShape> ActivationAt(int first) const {
    const Activation activation = {Data<uint8_t>((*this)[first]), Data<float>((*this)[first + 1]),
                                   ReadGrid((*this)[first + 3])};
    return {activation, (*this)[activation.quantized() ? first : first + 1].shape()};
  }

  // Empty unless `needed`.
  tf::Tensor Allocate(int output, const tf::TensorShape& shape, bool needed = true) const {
    const tf::Tensor tensor(Pool(), context_->expected_output_dtype(output),
                            needed ? shape : tf::TensorShape({0}));
    if (!tensor.IsInitialized()) throw std::bad_alloc();
    context_->set_output(output, tensor);
    return tensor;
  }

  // Sets the six outputs of an op that rounds to the grid in its last input.
  void Produce(const tf::TensorShape& shape, Bounds bounds, const std::vector<Grid>& input_grids,
               const std::function<Extent(const Output&)>& compute) const {
    Grid grid = ReadGrid((*this)[context_->num_inputs() - 1]);
    for (const Grid& input : input_grids) {
      Require(!input.active == !grid.active, "an op's grids must be all active or all inactive");
    }
    Allocate(2, {0});
    const Extent extent = compute({{Data<uint8_t>(Allocate(0, shape, grid.active)),
                                    Data<float>(Allocate(1, shape, !grid.active)), grid},
                                   AsReals(Allocate(5, shape, Wants(5))),
                                   bounds});
    if (!extent.finite) grid.scale = std::numeric_limits<float>::quiet_NaN();
    *Data<Grid>(Allocate(3, {4})) = grid;
    float* observed = Data<float>(Allocate(4, {2}));
    observed[0] = extent.low * grid.scale;
    observed[1] = extent.high * grid.scale;
  }

  Workers workers;

 private:
  tf::OpKernelContext* context_;
};

Bounds ReadBounds(const tf::NodeDef& node) {
  const Bounds bounds = {Attr<float>(node, "low"), Attr<float>(node, "high")};
  Require(bounds.low <= 0 && bounds.high > 0, "the bounds must be low <= 0 < high");
  return bounds;
}

class ConvolutionAttrs {
 public:
  explicit ConvolutionAttrs(const tf::NodeDef& node)
      : depthwise_(Attr<bool>(node, "depthwise")),
        same_padding_(Attr<bool>(node, "same_padding")),
        weight_bits_(Attr<int64_t>(node, "weight_bits")),
        strides_(List(node, "strides", 2, 1)),
        dilations_(List(node, "dilations", 2, 1)),
        paddings_(List(node, "paddings", 4, 0)) {
    Require(weight_bits_ >= 2 && weight_bits_ <= 8, "weight_bits must be from 2 to 8");
  }

  // The layer in inputs 0 to 4 of either op, and its output's shape.
  std::pair<Layer, tf::TensorShape> Read(const Call& call, bool batch_statistics) const {
    const auto [input, shape] = call.ActivationAt(0);
    const tf::Tensor& kernel = call[4];
    const bool dense = kernel.dims() == 2;
    const auto mismatch = [&, shape = shape](bool fits) {
      if (fits) return;
      Require(false, "an input of shape ", shape.DebugString(), " does not fit a kernel of shape ",
              kernel.shape().DebugString());
    };
    mismatch(kernel.NumElements() > 0 &&
             (dense ? shape.dims() >= 1 && !depthwise_ : kernel.dims() == 4 && shape.dims() == 4));
    const int64_t depth = kernel.dim_size(kernel.dims() - 2);
    Geometry g;
    g.in_channels = shape.dim_size(shape.dims() - 1);
    g.out_channels = kernel.dim_size(kernel.dims() - 1) * (depthwise_ ? depth : 1);
    mismatch(dense || depthwise_ ? g.in_channels == depth
                                 : g.in_channels > 0 && g.in_channels % depth == 0);
    g.groups = depthwise_ ? depth : g.in_channels / depth;
    mismatch(g.out_channels % g.groups == 0);

    std::vector<int64_t> dims;
    for (const auto dim : shape) dims.push_back(dim.size);
    dims.back() = g.out_channels;
    if (dense) {
      g.x.in = g.x.out = shape.num_elements() / depth;
    } else {
      g.batch = dims[0];
      g.y = MakeAxis(0, dims[1], kernel.dim_size(0));
      g.x = MakeAxis(1, dims[2], kernel.dim_size(1));
      dims[1] = g.y.out;
      dims[2] = g.x.out;
    }
    tf::TensorShape output;
    Require(tf::TensorShape::BuildTensorShape(dims, &output).ok(), "the output is too large");
    return {{g, input, Data<float>(kernel), static_cast<int>(weight_bits_), batch_statistics},
            output};
  }

 private:
  static std::vector<int64_t> List(const tf::NodeDef& node, const char* name, size_t size,
                                   int64_t least) {
    const auto values = Attr<std::vector<int64_t>>(node, name);
    const auto valid = [&](int64_t value) { return value >= least && value <= kLargestAttribute; };
    Require(values.size() == size && std::all_of(values.begin(), values.end(), valid), name,
            " must be ", size, " numbers from ", least, " to ", kLargestAttribute);
    return values;
  }

  Axis MakeAxis(int index, int64_t size, int64_t kernel) const {
    Axis axis = {size,
                 0,
                 kernel,
                 strides_[index],
                 kernel > 1 ? dilations_[index] : 1,
                 paddings_[2 * index],
                 paddings_[2 * index + 1]};
    Require(size > 0, "the input has no pixels");
    int64_t padded = size + axis.before + axis.after;
    if (same_padding_) {
      const int64_t reach = (CeilDiv(padded, axis.stride) - 1) * axis.stride + axis.span();
      const int64_t missing = std::max<int64_t>(reach - padded, 0);
      axis.before += missing / 2;
      axis.after += missing - missing / 2;
      padded += missing;
    }
    Require(padded >= axis.span(), "the kernel spans ", axis.span(),
            " pixels, but the padded input has only ", padded);
    axis.out = (padded - axis.span()) / axis.stride + 1;
    return axis;
  }

  bool depthwise_, same_padding_;
  int64_t weight_bits_;
  std::vector<int64_t> strides_, dilations_, paddings_;
};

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

struct LayerOp {
  explicit LayerOp(const tf::NodeDef& node)
      : convolution(node),
        bounds(ReadBounds(node)),
        epsilon(Attr<float>(node, "epsilon")),
        per_channel(Attr<bool>(node, "per_channel")),
        unbiased_variance(Attr<bool>(node, "unbiased_variance")),
        expose_convolved(Attr<bool>(node, "expose_convolved")) {}

  void Run(const Call& call) const {
    const bool normalised = call[6].NumElements() > 0;
    const auto read = convolution.Read(call, call.Flag(10));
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
  }

  ConvolutionAttrs convolution;
  Bounds bounds;
  float epsilon;
  bool per_channel, unbiased_variance, expose_convolved;
};

struct LayerGradientOp {
  explicit LayerGradientOp(const tf::NodeDef& node) : convolution(node) {}

  void Run(const Call& call) const {
    const auto [layer, shape] = convolution.Read(call, call.Flag(8));
    const int64_t channels = layer.geometry.out_channels;
    RequireShape(call[2], shape, "the gradient");
    RequireShape(call[5], shape, "saved");
    if (layer.input.quantized()) RequireShape(call[6], call[4].shape(), "weight_codes");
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

template <class Body>
absl::Status StatusOf(Body body) {
  try {
    body();
    return absl::OkStatus();
  } catch (const std::invalid_argument& error) {
    return absl::InvalidArgumentError(error.what());
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("out of memory; try a smaller batch");
  } catch (const std::exception& error) {
    return absl::InternalError(absl::StrCat(error.what(), "; try backend=\"portable\""));
  }
}

// Turns an op's exceptions into TensorFlow errors.
template <class Op>
class Kernel : public tf::OpKernel {
 public:
  explicit Kernel(tf::OpKernelConstruction* context) : OpKernel(context) {
    context->SetStatus(StatusOf([&] { op_.emplace(context->def()); }));
  }
  void Compute(tf::OpKernelContext* context) override {
    context->SetStatus(StatusOf([&] { op_->Run(Call(context)); }));
  }

 private:
  std::optional<Op> op_;
};

#define QAT_REGISTER(name) \
  REGISTER_KERNEL_BUILDER(Name("Qat" #name).Device(tf::DEVICE_CPU), Kernel<name##Op>)

QAT_REGISTER(Quantize);
QAT_REGISTER(Dequantize);
QAT_REGISTER(Add);
QAT_REGISTER(PassGradient);
QAT_REGISTER(Layer);
QAT_REGISTER(LayerGradient);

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
