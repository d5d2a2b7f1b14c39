// What the parts of the Python module share: buffer types, and their checks.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "program.h"

namespace kvrelay {

namespace nb = nanobind;
using namespace nb::literals;

template <class... Traits>
using Array = nb::ndarray<nb::c_contig, nb::device::cpu, Traits...>;
using Rows = Array<float, nb::ndim<2>>;
using Floats = Array<float, nb::ndim<1>>;
using Ints = Array<int32_t, nb::ndim<1>>;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// A converted buffer would be a temporary copy: results would be lost, and a program's addresses would
// dangle.
inline auto in_place(const char* name) { return nb::arg(name).noconvert(); }

// An attribute of one of the dataclasses in interface.py.
template <class T>
T field(nb::handle object, const char* name) {
  return nb::cast<T>(object.attr(name), /*convert=*/std::is_arithmetic_v<T>);
}

inline const float* vector_of(nb::handle owner, const char* name, size_t size) {
  if (owner.attr(name).is_none()) return nullptr;
  const auto vector = field<Floats>(owner, name);
  require(vector.size() == size, "a vector has the wrong size");
  return vector.data();
}

template <class A>
Dtype dtype_of(const A& array) {
  if (array.dtype() == nb::dtype<float>()) return Dtype::kFloat32;
  require(array.dtype().code == uint8_t(nb::dlpack::dtype_code::Bfloat), "expected float32 or bfloat16");
  return Dtype::kBfloat16;
}

// The layer that `tiles` holds, or the first one if it has a leading dimension of layers.
template <class A>
KvLayer layer_of(const A& tiles, int head_dim) {
  const size_t last = tiles.ndim() - 1;
  const bool quantized = tiles.dtype() == nb::dtype<int8_t>();
  const KvLayer layer{tiles.data(),
                      quantized ? Dtype{} : dtype_of(tiles),
                      quantized,
                      int(tiles.shape(last - 2)),
                      int(tiles.shape(last - 1)),
                      head_dim};
  require(head_dim > 0 && tiles.shape(last) == layer.tile_size(), "the KV tiles don't fit the head size");
  return layer;
}

void bind_program(nb::module_& module);
void bind_lane(nb::module_& module);

}  // namespace kvrelay
