// From an op's attributes and shapes to a checked Geometry.
#ifndef QAT_KERNELS_CC_OP_GEOMETRY_H_
#define QAT_KERNELS_CC_OP_GEOMETRY_H_

#include "layer.h"
#include "max_pool.h"
#include "op_call.h"

namespace qat {

inline std::vector<int64_t> ListAttr(const tf::NodeDef& node, const char* name, size_t size,
                                     int64_t least) {
  constexpr int64_t kMost = 1 << 16;  // Cannot overflow any index arithmetic.
  const auto values = Attr<std::vector<int64_t>>(node, name);
  const auto valid = [&](int64_t value) { return value >= least && value <= kMost; };
  Require(values.size() == size && std::all_of(values.begin(), values.end(), valid), name,
          " must be ", size, " numbers from ", least, " to ", kMost);
  return values;
}

class WindowAttrs {
 public:
  explicit WindowAttrs(const tf::NodeDef& node)
      : same_padding_(Attr<bool>(node, "same_padding")),
        strides_(ListAttr(node, "strides", 2, 1)),
        paddings_(ListAttr(node, "paddings", 4, 0)) {}

  Zeros zeros() const { return {paddings_[0], paddings_[1], paddings_[2], paddings_[3]}; }

  // Completes a geometry that has its channels, kernel sizes and dilations; gives the output shape.
  tf::TensorShape Slide(const tf::TensorShape& input, Geometry& g) const {
    g.batch = input.dim_size(0);
    Slide(0, input.dim_size(1), g.y);
    Slide(1, input.dim_size(2), g.x);
    return CheckedShape({g.batch, g.y.out, g.x.out, g.out_channels});
  }

  static tf::TensorShape CheckedShape(absl::Span<const int64_t> sizes) {
    tf::TensorShape shape;
    const bool valid = tf::TensorShape::BuildTensorShape(sizes, &shape).ok();
    Require(valid && shape.num_elements() < int64_t{1} << 40, "the output is too large");
    return shape;
  }

 private:
  void Slide(int index, int64_t size, Axis& axis) const {
    Require(size > 0, "the input has no pixels");
    axis.in = size;
    axis.stride = strides_[index];
    axis.before = paddings_[2 * index];
    axis.after = paddings_[2 * index + 1];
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
  }

  bool same_padding_;
  std::vector<int64_t> strides_, paddings_;
};

class PoolAttrs : public WindowAttrs {
 public:
  explicit PoolAttrs(const tf::NodeDef& node)
      : WindowAttrs(node), size_(ListAttr(node, "size", 2, 1)) {
    Require(size_[0] * size_[1] <= 256, "a window has at most 256 positions");
  }

  std::pair<Geometry, tf::TensorShape> Read(const tf::TensorShape& input) const {
    Require(input.dims() == 4, "the input must have rank 4");
    Geometry g;
    g.in_channels = g.out_channels = input.dim_size(3);
    g.y.kernel = size_[0];
    g.x.kernel = size_[1];
    const tf::TensorShape output = Slide(input, g);
    return {g, output};
  }

 private:
  std::vector<int64_t> size_;
};

class ConvolutionAttrs : WindowAttrs {
 public:
  explicit ConvolutionAttrs(const tf::NodeDef& node)
      : WindowAttrs(node),
        depthwise_(Attr<bool>(node, "depthwise")),
        transposed_(Attr<bool>(node, "transposed")),
        weight_bits_(Attr<int64_t>(node, "weight_bits")),
        dilations_(ListAttr(node, "dilations", 2, 1)) {
    Require(weight_bits_ >= 2 && weight_bits_ <= 8, "weight_bits must be from 2 to 8");
  }

  // The layer in inputs 0 to 4 of either op, and its output's shape.
  std::pair<Layer, tf::TensorShape> Read(const Call& call, bool batch_statistics,
                                         const tf::Tensor& output_size) const {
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

    tf::TensorShape output;
    if (dense) {
      g.x.in = g.x.out = shape.num_elements() / depth;
      auto sizes = shape.dim_sizes();
      sizes.back() = g.out_channels;
      output = CheckedShape(sizes);
    } else {
      g.y.kernel = kernel.dim_size(0);
      g.x.kernel = kernel.dim_size(1);
      if (g.y.kernel > 1) g.y.dilation = dilations_[0];
      if (g.x.kernel > 1) g.x.dilation = dilations_[1];
      output = transposed_ ? Spread(shape, output_size, g) : Slide(shape, g);
    }
    mismatch(!transposed_ || (!dense && !depthwise_ && g.groups == 1));
    return {{g, input, Data<float>(kernel), static_cast<int>(weight_bits_), batch_statistics},
            output};
  }

 private:
  // Slide for a transposed convolution, whose window moves over its output.
  tf::TensorShape Spread(const tf::TensorShape& input, const tf::Tensor& size, Geometry& g) const {
    RequireShape(size, {2}, "output_size");
    const int32_t* sizes = Data<int32_t>(size);
    const auto output = CheckedShape({input.dim_size(0), sizes[0], sizes[1], g.out_channels});
    Slide(output, g);
    Require(g.y.out == input.dim_size(1) && g.x.out == input.dim_size(2), "an output of shape ",
            output.DebugString(), " does not fit an input of shape ", input.DebugString());
    std::swap(g.y.in, g.y.out);
    std::swap(g.x.in, g.x.out);
    g.transposed = 1;
    return output;
  }

  bool depthwise_, transposed_;
  int64_t weight_bits_;
  std::vector<int64_t> dilations_;
};

}  // namespace qat

#endif  // QAT_KERNELS_CC_OP_GEOMETRY_H_
