// The ops' signatures.
//
// An activation travels as four tensors: `codes` (empty while its grid is inactive), `values`
// (empty while it is active), `grid`, and an always empty `carrier`, whose gradient is that of the
// whole activation. So none of them but the grid has a static shape.
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

using tensorflow::shape_inference::UnknownShape;

#define QAT_GRADIENT_TYPE Attr("G: {float, bfloat16}")

#define QAT_ACTIVATION_INPUT(name) \
  Input(name "codes: uint8")       \
      .Input(name "values: float") \
      .Input(name "carrier: G")    \
      .Input(name "grid: float")

// `observed` is the lowest and highest real value before rounding, or NaN if any was not finite.
#define QAT_ACTIVATION_OUTPUT                          \
  Input("target_grid: float")                          \
      .Attr("low: float")                              \
      .Attr("high: float")                             \
      .QAT_GRADIENT_TYPE.Output("output_codes: uint8") \
      .Output("output_values: float")                  \
      .Output("output_carrier: G")                     \
      .Output("output_grid: float")                    \
      .Output("observed: float")                       \
      .Output("saved: G")

// The last output of an op that rounds. It is empty unless the grid is active and `learns`.
#define QAT_ERRORS_OUTPUT Attr("learns: bool").Output("errors: int8")

// `paddings` is the zeros at the top, bottom, left and right. SAME's padding goes around them.
#define QAT_WINDOW_ATTRS \
  Attr("strides: list(int)").Attr("same_padding: bool").Attr("paddings: list(int)")

// A kernel of rank 2 makes a dense layer. `output_size` is empty unless `transposed`.
#define QAT_CONVOLUTION_ATTRS               \
  QAT_WINDOW_ATTRS.Attr("transposed: bool") \
      .Attr("depthwise: bool")              \
      .Attr("dilations: list(int)")         \
      .Attr("weight_bits: int")

REGISTER_OP("QatQuantize")
    .Input("values: float")
    .QAT_ACTIVATION_OUTPUT.QAT_ERRORS_OUTPUT.SetShapeFn(UnknownShape);

REGISTER_OP("QatDequantize")
    .QAT_ACTIVATION_INPUT("")
    .QAT_GRADIENT_TYPE.Output("output: float")
    .SetShapeFn(UnknownShape);

REGISTER_OP("QatAdd")
    .QAT_ACTIVATION_INPUT("a_")
    .QAT_ACTIVATION_INPUT("b_")
    .QAT_ACTIVATION_OUTPUT.QAT_ERRORS_OUTPUT.SetShapeFn(UnknownShape);

REGISTER_OP("QatPassGradient")
    .Input("gradient: G")
    .Input("saved: G")
    .QAT_GRADIENT_TYPE.Attr("T: {float, bfloat16}")
    .Output("input_gradient: T")
    .SetShapeFn(UnknownShape);

// See RangeSums.
REGISTER_OP("QatRangeGradient")
    .Input("gradient: G")
    .Input("errors: int8")
    .QAT_GRADIENT_TYPE.Output("sums: float")
    .SetShapeFn(UnknownShape);

// While the grid is active, the results and slopes for the 256 codes count, and
// otherwise those for the values. Only the gradient reads the slopes.
REGISTER_OP("QatLookUp")
    .QAT_ACTIVATION_INPUT("")
    .Input("code_results: float")
    .Input("code_slopes: float")
    .Input("value_results: float")
    .Input("value_slopes: float")
    .QAT_ACTIVATION_OUTPUT.QAT_ERRORS_OUTPUT.SetShapeFn(UnknownShape);

REGISTER_OP("QatLookUpGradient")
    .Input("codes: uint8")
    .Input("value_slopes: float")
    .Input("gradient: G")
    .Input("grid: float")
    .Input("code_slopes: float")
    .QAT_GRADIENT_TYPE.Output("input_gradient: G")
    .SetShapeFn(UnknownShape);

// These three take images, and `means` and `gains` are [images, channels].
REGISTER_OP("QatPixelMeans")
    .QAT_ACTIVATION_INPUT("")
    .QAT_GRADIENT_TYPE.Output("means: float")
    .Output("input_shape: int32")
    .SetShapeFn(UnknownShape);

REGISTER_OP("QatGate")
    .QAT_ACTIVATION_INPUT("")
    .Input("gains: float")
    .QAT_ACTIVATION_OUTPUT.QAT_ERRORS_OUTPUT.SetShapeFn(UnknownShape);

REGISTER_OP("QatGateGradient")
    .Input("gradient: G")
    .Input("saved: G")
    .Input("gains: float")
    .QAT_GRADIENT_TYPE.Output("input_gradient: G")
    .Output("gains_gradient: float")
    .SetShapeFn(UnknownShape);

// `sums` and `terms` have the input's shape, with a last axis of 2; see per_row.h.
REGISTER_OP("QatRowSums")
    .QAT_ACTIVATION_INPUT("")
    .QAT_GRADIENT_TYPE.Output("sums: float")
    .SetShapeFn(UnknownShape);

REGISTER_OP("QatRowSumsGradient")
    .Input("codes: uint8")
    .Input("values: float")
    .Input("sums_gradient: float")
    .Input("grid: float")
    .QAT_GRADIENT_TYPE.Output("input_gradient: G")
    .SetShapeFn(UnknownShape);

REGISTER_OP("QatRowScale")
    .QAT_ACTIVATION_INPUT("")
    .Input("terms: float")
    .QAT_ACTIVATION_OUTPUT.QAT_ERRORS_OUTPUT.SetShapeFn(UnknownShape);

REGISTER_OP("QatRowScaleGradient")
    .Input("codes: uint8")
    .Input("values: float")
    .Input("gradient: G")
    .Input("grid: float")
    .Input("terms: float")
    .Input("saved: G")
    .QAT_GRADIENT_TYPE.Output("input_gradient: G")
    .Output("terms_gradient: float")
    .SetShapeFn(UnknownShape);

// `bias` may be empty, and so may all four of batch norm's vectors together. `convolved`, the value
// before the bias, is empty without `expose_convolved`. The `kept` tensors are the input, for the
// gradient. With `compact`, values are kept as codes, so that a step that does not round yet needs
// no more memory than the others.
REGISTER_OP("QatLayer")
    .QAT_ACTIVATION_INPUT("")
    .Input("kernel: float")
    .Input("bias: float")
    .Input("gamma: float")
    .Input("beta: float")
    .Input("moving_mean: float")
    .Input("moving_variance: float")
    .Input("batch_statistics: bool")
    .Input("output_size: int32")
    .QAT_CONVOLUTION_ATTRS.Attr("per_channel: bool")
    .Attr("epsilon: float")
    .Attr("unbiased_variance: bool")
    .Attr("expose_convolved: bool")
    .Attr("compact: bool")
    .QAT_ACTIVATION_OUTPUT.Output("mean: float")
    .Output("variance: float")
    .Output("weight_codes: int8")
    .Output("steps_and_gains: float")
    .Output("convolved: float")
    .Output("kept_codes: uint8")
    .Output("kept_values: float")
    .Output("kept_grid: float")
    .QAT_ERRORS_OUTPUT.SetShapeFn(UnknownShape);

REGISTER_OP("QatLayerGradient")
    .Input("codes: uint8")
    .Input("values: float")
    .Input("gradient: G")
    .Input("grid: float")
    .Input("kernel: float")
    .Input("saved: G")
    .Input("weight_codes: int8")
    .Input("steps_and_gains: float")
    .Input("batch_statistics: bool")
    .Input("convolved_gradient: float")
    .Input("output_size: int32")
    .QAT_CONVOLUTION_ATTRS.QAT_GRADIENT_TYPE.Output("input_gradient: G")
    .Output("kernel_gradient: float")
    .Output("bias_gradient: float")
    .Output("gamma_gradient: float")
    .Output("beta_gradient: float")
    .SetShapeFn(UnknownShape);

REGISTER_OP("QatMaxPool")
    .QAT_ACTIVATION_INPUT("")
    .QAT_WINDOW_ATTRS.Attr("size: list(int)")
    .QAT_GRADIENT_TYPE.Output("output_codes: uint8")
    .Output("output_values: float")
    .Output("output_carrier: G")
    .Output("winners: uint8")
    .SetShapeFn(UnknownShape);

REGISTER_OP("QatMaxPoolGradient")
    .Input("codes: uint8")
    .Input("values: float")
    .Input("gradient: G")
    .Input("grid: float")
    .Input("winners: uint8")
    .QAT_WINDOW_ATTRS.Attr("size: list(int)")
    .QAT_GRADIENT_TYPE.Output("input_gradient: G")
    .SetShapeFn(UnknownShape);
