#include "per_row.h"

#include "memory.h"

namespace qat {
namespace {

Chunks Cut(Rows rows) { return Chunks(rows.count, rows.width, CeilDiv(8192, rows.width)); }

// Calls task(chunk, its first row, its real values), which may overwrite those.
void ForChunks(Rows rows, Activation input, const Workers& workers,
               const std::function<void(Chunk, int64_t, float*)>& task) {
  Cut(rows).For(workers, [&](Chunk chunk) {
    const Buffer values = Buffer::OfFloats(chunk.size);
    Simd::Get().Decode(input + chunk.begin, chunk.size, input.grid.scale, {values.data()});
    task(chunk, chunk.begin / rows.width, values.floats());
  });
}

}  // namespace

void RowSums(Rows rows, Activation input, RowPair* sums, const Workers& workers) {
  ForChunks(rows, input, workers, [&](Chunk chunk, int64_t row, float* x) {
    Simd::Get().SumRows(x, x, chunk.size, rows.width, sums + row);
  });
}

void RowSumsGradient(Rows rows, Activation input, const RowPair* d_sums, Reals input_gradient,
                     const Workers& workers) {
  std::vector<RowPair> terms(d_sums, d_sums + rows.count);
  for (RowPair& pair : terms) pair.first *= 2;
  ForChunks(rows, input, workers, [&](Chunk chunk, int64_t row, float* x) {
    Simd::Get().ScaleRows(x, chunk.size, rows.width, &terms[row], input_gradient + chunk.begin);
  });
}

Extent RowScale(Rows rows, Activation input, const RowPair* terms, const Output& output,
                const Workers& workers) {
  const Epilogue epilogue = Scaling(1 / output.activation.grid.scale, output);
  std::vector<Extent> extents(Cut(rows).count());
  ForChunks(rows, input, workers, [&](Chunk chunk, int64_t row, float* x) {
    Simd::Get().ScaleRows(x, chunk.size, rows.width, terms + row, {x});
    extents[chunk.index] = output.Finish(chunk, x, epilogue);
  });
  return Union(extents);
}

void RowScaleGradient(Rows rows, Activation input, const RowPair* terms, Reals dy, Reals saved,
                      Reals input_gradient, RowPair* d_terms, const Workers& workers) {
  const EpilogueGradient unchanged = Unchanged();
  std::vector<RowPair> factors(terms, terms + rows.count);
  for (RowPair& pair : factors) pair.second = 0;
  ForChunks(rows, input, workers, [&](Chunk chunk, int64_t row, float* x) {
    const Simd& simd = Simd::Get();
    const Buffer passed = Buffer::OfFloats(chunk.size);
    simd.Backpropagate(dy + chunk.begin, saved + chunk.begin, chunk.size, unchanged,
                       {passed.data()});
    simd.SumRows(passed.floats(), x, chunk.size, rows.width, d_terms + row);
    simd.ScaleRows(passed.floats(), chunk.size, rows.width, &factors[row],
                   input_gradient + chunk.begin);
  });
}

}  // namespace qat
