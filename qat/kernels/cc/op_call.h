// Checked access to an op's tensors and attributes. A failed check becomes a TensorFlow error.
#ifndef QAT_KERNELS_CC_OP_CALL_H_
#define QAT_KERNELS_CC_OP_CALL_H_

#include <limits>
#include <optional>
#include <stdexcept>

#include "elementwise.h"
#include "memory.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/platform/threadpool.h"

namespace qat {

namespace tf = tensorflow;

template <class... Parts>
void Require(bool condition, const Parts&... message) {
  if (!condition) throw std::invalid_argument(absl::StrCat(message...));
}

inline void RequireShape(const tf::Tensor& tensor, const tf::TensorShape& shape, const char* name) {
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

inline Reals AsReals(const tf::Tensor& tensor) {
  return {Data<void>(tensor), tensor.dtype() == tf::DT_BFLOAT16};
}

inline Grid ReadGrid(const tf::Tensor& tensor) {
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

  // Empty unless `needed`, but of the same rank, so that stock ops can rearrange it like a full
  // one.
  tf::Tensor Allocate(int output, const tf::TensorShape& shape, bool needed = true) const {
    tf::TensorShape own = needed || shape.dims() ? shape : tf::TensorShape({0});
    if (!needed) own.set_dim(0, 0);
    const tf::Tensor tensor(Pool(), context_->expected_output_dtype(output), own);
    if (!tensor.IsInitialized()) throw std::bad_alloc();
    context_->set_output(output, tensor);
    return tensor;
  }

  void Pass(int input, int output) const { context_->set_output(output, (*this)[input]); }

  // Sets the first three outputs.
  Activation AllocateActivation(const tf::TensorShape& shape, Grid grid) const {
    Allocate(2, {0});
    return {Data<uint8_t>(Allocate(0, shape, grid.active)),
            Data<float>(Allocate(1, shape, !grid.active)), grid};
  }

  // Sets the first six outputs, and the last, of an op that rounds to the grid in its last input.
  void Produce(const tf::TensorShape& shape, Bounds bounds, const std::vector<Grid>& input_grids,
               const std::function<Extent(const Output&)>& compute, bool saves = true) const {
    Grid grid = ReadGrid((*this)[context_->num_inputs() - 1]);
    for (const Grid& input : input_grids) {
      Require(!input.active == !grid.active, "an op's grids must be all active or all inactive");
    }
    const bool learns = grid.active && Attr<bool>(context_->op_kernel().def(), "learns");
    int8_t* errors = Data<int8_t>(Allocate(context_->num_outputs() - 1, shape, learns));
    const Extent extent = compute({AllocateActivation(shape, grid),
                                   AsReals(Allocate(5, shape, saves && Wants(5))), bounds, errors});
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

}  // namespace qat

#endif  // QAT_KERNELS_CC_OP_CALL_H_
