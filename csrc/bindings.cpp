// The Python module: checks the shapes of buffers and turns them into kernel arguments.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "kv_copy.h"
#include "program.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace kvrelay {
namespace {

template <class... Traits>
using Array = nb::ndarray<nb::c_contig, nb::device::cpu, Traits...>;
using Rows = Array<float, nb::ndim<2>>;
using Floats = Array<float, nb::ndim<1>>;
using Ints = Array<int32_t, nb::ndim<1>>;
using Strips = Array<nb::ndim<3>>;     // [strips, lines, one line]
using KvTiles = Array<nb::ndim<3>>;    // [heads, tiles, one tile]
using KvStorage = Array<nb::ndim<4>>;  // [layers, heads, tiles, one tile]

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class A>
Dtype dtype_of(const A& array) {
  if (array.dtype() == nb::dtype<float>()) return Dtype::kFloat32;
  require(array.dtype().code == uint8_t(nb::dlpack::dtype_code::Bfloat), "expected float32 or bfloat16");
  return Dtype::kBfloat16;
}

float* rows_of(const Program& program, const Rows& rows, size_t width) {
  require(rows.shape(0) >= size_t(program.max_rows()), "a buffer has fewer rows than the program");
  require(rows.shape(1) == width, "a buffer has the wrong width");
  return rows.data();
}

const int32_t* one_per_row(const Program& program, const Ints& values) {
  require(values.size() >= size_t(program.max_rows()), "a buffer has fewer rows than the program");
  return values.data();
}

const float* vector_of(const std::optional<Floats>& vector, size_t size) {
  require(!vector || vector->size() == size, "a vector has the wrong size");
  return vector ? vector->data() : nullptr;
}

Matrix matrix_of(const Strips& strips, const std::optional<Floats>& bias, int inputs, int columns) {
  const int num_panels = ceil_div(columns, kPanel), depth = round_up(inputs, kStrip);
  require(strips.size() == size_t(num_panels) * kPanel * depth, "the packed matrix has the wrong size");
  return {strips.data(), vector_of(bias, num_panels * kPanel), dtype_of(strips), num_panels, depth};
}

// The layer that `tiles` holds, or the first one if it has a leading dimension of layers.
template <class A>
KvLayer layer_of(const A& tiles, int head_dim) {
  const size_t last = tiles.ndim() - 1;
  const KvLayer layer{tiles.data(), dtype_of(tiles), int(tiles.shape(last - 2)), int(tiles.shape(last - 1)),
                      head_dim};
  require(head_dim > 0 && tiles.shape(last) == layer.tile_size(), "the KV tiles don't fit the head size");
  return layer;
}

Batch batch_of(const Program& program, nb::handle batch) {
  const auto field = [&](const char* name) { return nb::cast<Ints>(batch.attr(name), /*convert=*/false); };
  return {field("sizes").data(),
          one_per_row(program, field("positions")),
          one_per_row(program, field("slots")),
          field("query_starts").data(),
          field("block_table").data(),
          nb::cast<int>(batch.attr("page_size"))};
}

int query_heads(const Rows& queries, const KvLayer& kv) {
  require(queries.shape(1) % (kv.num_heads * kv.head_dim) == 0, "query heads must be a multiple of KV heads");
  return queries.shape(1) / kv.head_dim;
}

void add_embed(Program& program, Strips table, int vocab_size, Ints token_ids, Rows out) {
  const int width = out.shape(1);
  program.add(&KernelSet::embed, {matrix_of(table, {}, width, vocab_size), one_per_row(program, token_ids),
                                  rows_of(program, out, width), vocab_size, width});
}

void add_linear(Program& program, Strips strips, std::optional<Floats> bias, bool gated, Rows x, Rows out) {
  const int inputs = x.shape(1), outputs = out.shape(1);
  program.add(&KernelSet::linear,
              {matrix_of(strips, bias, inputs, gated ? 2 * outputs : outputs), rows_of(program, x, inputs),
               rows_of(program, out, outputs), inputs, outputs, gated});
}

void add_norm(Program& program, Rows residual, std::optional<Rows> update, Floats weight, float eps,
              Rows out) {
  const int width = weight.size();
  program.add(&KernelSet::add_rms_norm,
              {rows_of(program, residual, width), update ? rows_of(program, *update, width) : nullptr,
               weight.data(), rows_of(program, out, width), width, eps});
}

void add_rope(Program& program, Rows qkv, Array<float, nb::shape<-1, 2, -1>> rotation,
              std::optional<Floats> query_norm, std::optional<Floats> key_norm, float eps, KvTiles tiles,
              int head_dim, nb::handle batch, Rows queries) {
  const KvLayer kv = layer_of(tiles, head_dim);
  const int heads = query_heads(queries, kv), pairs = rotation.shape(2);
  require(2 * pairs <= head_dim, "the rope table is wider than a head");
  program.add(&KernelSet::rope_store,
              {rows_of(program, qkv, (heads + 2 * kv.num_heads) * head_dim), rotation.data(),
               vector_of(query_norm, head_dim), vector_of(key_norm, head_dim),
               rows_of(program, queries, heads * head_dim), kv, batch_of(program, batch), heads,
               int(rotation.shape(0)), pairs, eps});
  program.mark_store();
}

void add_attention(Program& program, Rows queries, KvTiles tiles, int head_dim, nb::handle batch, Rows out) {
  const KvLayer kv = layer_of(tiles, head_dim);
  const int heads = query_heads(queries, kv);
  program.add(&KernelSet::attention,
              {rows_of(program, queries, heads * head_dim), rows_of(program, out, heads * head_dim), kv,
               batch_of(program, batch), heads});
}

template <class Args>
void run_now(Runtime& runtime, Kernel<Args> KernelSet::* kernel, const Args& args, int rows) {
  nb::gil_scoped_release released;
  std::lock_guard lock(runtime.busy);
  (runtime.kernels.*kernel)(args, rows, runtime.pool);
}

void sample(Runtime& runtime, Rows logits, Array<double, nb::shape<-1, 5>> settings, Ints token_ids) {
  const size_t rows = logits.shape(0);
  require(settings.shape(0) == rows && token_ids.size() == rows,
          "expected settings and a result for each row");
  run_now(runtime, &KernelSet::sample,
          {logits.data(), settings.data(), token_ids.data(), int(logits.shape(1))}, rows);
}

void score(Runtime& runtime, Rows logits, Array<int32_t, nb::ndim<2>> token_ids, Rows logprobs) {
  const size_t rows = logits.shape(0), width = token_ids.shape(1);
  require(token_ids.shape(0) == rows && logprobs.size() == rows * width, "expected a result for each row");
  require(width >= 1 && width <= 1 + logits.shape(1), "more alternatives than the vocabulary has");
  run_now(runtime, &KernelSet::score,
          {logits.data(), token_ids.data(), logprobs.data(), int(logits.shape(1)), int(width) - 1}, rows);
}

// `rows` is [slots, layers, 2, heads, head_dim].
template <Direction direction>
void copy_kv(KvStorage storage, Ints slots, Array<nb::ndim<5>> rows) {
  KvLayer layer = layer_of(storage, rows.shape(4));
  const size_t num_layers = storage.shape(0), layer_width = 2 * layer.num_heads * layer.head_dim;
  require(rows.dtype() == storage.dtype() && rows.size() == slots.size() * num_layers * layer_width,
          "the rows don't fit the KV pool");
  check_indexes(slots.data(), slots.size(), 0, layer.num_tiles * kStrip, "a slot is outside the KV pool");
  nb::gil_scoped_release released;
  with_type(layer.dtype, [&]<class T>(T) {
    for (size_t i = 0; i < num_layers; ++i) {
      layer.data = static_cast<T*>(storage.data()) + i * (storage.size() / num_layers);
      copy_slots<direction>(layer, slots.data(), slots.size(), static_cast<T*>(rows.data()) + i * layer_width,
                            num_layers * layer_width);
    }
  });
}

// A converted buffer would be a temporary copy: results would be lost, and a program's addresses would
// dangle.
auto in_place(const char* name) { return nb::arg(name).noconvert(); }

}  // namespace

NB_MODULE(_core, m) {
  m.attr("STRIP") = kStrip;
  m.attr("PANEL") = kPanel;
  m.def("supported_isas", supported_isas);
  m.def("read_slots", copy_kv<Direction::kToRows>, in_place("storage"), "slots"_a, in_place("rows"));
  m.def("write_slots", copy_kv<Direction::kToTiles>, in_place("storage"), "slots"_a, "rows"_a);

  nb::class_<Runtime>(m, "Runtime")
      .def(nb::init<const std::string&, int>(), "isa"_a, "num_threads"_a)
      .def("sample", sample, "logits"_a, "settings"_a, in_place("token_ids"))
      .def("score", score, "logits"_a, in_place("token_ids"), in_place("logprobs"));

  nb::class_<Program>(m, "Program")
      .def(nb::init<Runtime&, int>(), "runtime"_a, "max_rows"_a, nb::keep_alive<1, 2>())
      .def("embed", add_embed, in_place("table"), "vocab_size"_a, in_place("token_ids"), in_place("out"))
      .def("linear", add_linear, in_place("strips"), in_place("bias").none(), "gated"_a, in_place("x"),
           in_place("out"))
      .def("add_rms_norm", add_norm, in_place("residual"), in_place("update").none(), in_place("weight"),
           "eps"_a, in_place("out"))
      .def("rope_store", add_rope, in_place("qkv"), in_place("rotation"), in_place("query_norm").none(),
           in_place("key_norm").none(), "eps"_a, in_place("tiles"), "head_dim"_a, "batch"_a,
           in_place("queries"))
      .def("attention", add_attention, in_place("queries"), in_place("tiles"), "head_dim"_a, "batch"_a,
           in_place("out"))
      .def("run", &Program::run, "rows"_a, "stores_only"_a, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace kvrelay
