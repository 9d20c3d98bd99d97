// The ops of layer norm, which have two numbers for each row along the last axis.
#ifndef QAT_KERNELS_CC_PER_ROW_H_
#define QAT_KERNELS_CC_PER_ROW_H_

#include "elementwise.h"

namespace qat {

struct Rows {
  int64_t count, width;
};

// A row's sums are of its squares and of its values.
void RowSums(Rows, Activation, RowPair* sums, const Workers&);
void RowSumsGradient(Rows, Activation, const RowPair* d_sums, Reals input_gradient, const Workers&);

// A row's terms are a factor, and then an offset.
Extent RowScale(Rows, Activation, const RowPair* terms, const Output&, const Workers&);
void RowScaleGradient(Rows, Activation, const RowPair* terms, Reals dy, Reals saved,
                      Reals input_gradient, RowPair* d_terms, const Workers&);

}  // namespace qat

#endif  // QAT_KERNELS_CC_PER_ROW_H_
