// Note 00: layouts and their algebra. This is host code, so it needs no GPU.

#include <cute/tensor.hpp>
#include <sstream>
#include <string>

using namespace cute;

template <class Show>
void examples(Show show) {
  auto matrix = Layout<Shape<_4, _8>, Stride<_8, _1>>{};
  auto columns = Layout<Shape<_4, _8>>{};  // with no stride given: column-major
  show("row-major", matrix);
  show("  at (2,3)", matrix(2, 3));
  show("  at index 14", matrix(14));
  show("column-major", columns);
  show("  at (2,3)", columns(2, 3));

  show("coalesce", coalesce(columns));
  show("composition", composition(matrix, Layout<Shape<_4, _2>, Stride<_1, _16>>{}));

  auto evens = Layout<_4, _2>{};
  show("complement", complement(evens, _16{}));
  show("logical divide", logical_divide(Layout<_16>{}, evens));
  show("zipped divide", zipped_divide(matrix, Shape<_2, _4>{}));

  auto blocked = blocked_product(Layout<Shape<_2, _4>, Stride<_4, _1>>{}, Layout<Shape<_2, _2>>{});
  show("blocked product", blocked);
  show("  at (2,3)", blocked(2, 3));

  show("right inverse", right_inverse(matrix));
  show("  at offset 19", right_inverse(matrix)(19));

  // In place of a pointer, a counter: each element of this tensor is its own offset.
  Tensor offsets = make_tensor(counting_iterator<int>(0), matrix);
  Tensor tile = local_tile(offsets, Shape<_2, _4>{}, make_coord(1, 1));
  show("tile (1,1)", tile.layout());
  show("  starts at", tile(0));

  auto tv = Layout<Shape<Shape<_2, _4>, _4>, Stride<Stride<_16, _1>, _4>>{};
  Tensor partitioned = composition(offsets, tv);
  Tensor mine = partitioned(5, _);
  show("partitioned", partitioned.layout());
  show("thread 5", mine.layout());
  show("  starts at", mine(0));
}

// A line for each example: its name, a tab and its value.
extern "C" char const* report() {
  static std::string text;
  std::ostringstream lines;
  examples([&](char const* name, auto const& value) { lines << name << '\t' << value << '\n'; });
  text = lines.str();
  return text.c_str();
}
