// The Python module, and the calls in it that run at once: sampling, scoring, copying slots, and hashing and
// repacking weights.
#include "kv_copy.h"
#include "python/buffers.h"
#include "regroup_bits.h"

namespace kvrelay {
namespace {

using KvStorage = Array<nb::ndim<4>>;  // [layers, heads, tiles, one tile]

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

// `rows` is [slots, layers, 2, heads, head_dim and any scale].
template <Direction direction>
void copy_kv(KvStorage storage, int head_dim, Ints slots, Array<nb::ndim<5>> rows) {
  KvLayer layer = layer_of(storage, head_dim);
  const size_t num_layers = storage.shape(0),
               layer_width = 2 * layer.num_heads * (head_dim + layer.scale_size());
  require(rows.dtype() == storage.dtype() && rows.size() == slots.size() * num_layers * layer_width,
          "the rows don't fit the KV pool");
  check_indexes(slots.data(), slots.size(), 0, layer.num_tiles * kStrip, "a slot is outside the KV pool");
  nb::gil_scoped_release released;
  with_type(layer, [&]<class T>(T) {
    for (size_t i = 0; i < num_layers; ++i) {
      layer.data = static_cast<T*>(storage.data()) + i * (storage.size() / num_layers);
      copy_slots<direction>(layer, slots.data(), slots.size(), static_cast<T*>(rows.data()) + i * layer_width,
                            num_layers * layer_width);
    }
  });
}

// Each row's bytes times their keys. It is linear, so the sums of a row's slices add up to the row's.
void keyed_sums(Array<const uint8_t, nb::ndim<2>> rows, Array<const uint16_t, nb::ndim<1>> keys,
                Array<uint64_t, nb::ndim<1>> sums) {
  const size_t width = keys.size();
  require(rows.shape(0) == sums.size() && rows.shape(1) == width, "expected a key for each column");
  nb::gil_scoped_release released;
  constexpr size_t kBlock = 256;  // so many products fit 32 bits
  const uint16_t* key = keys.data();
  for (size_t row = 0; row < sums.size(); ++row) {
    const uint8_t* bytes = rows.data() + row * width;
    sums(row) = 0;
    for (size_t first = 0; first < width; first += kBlock) {
      uint32_t sum = 0;
      for (size_t i = first; i < std::min(first + kBlock, width); ++i) sum += uint32_t{bytes[i]} * key[i];
      sums(row) += sum;
    }
  }
}

// `plane` is [blocks, bytes], and `runs` is [blocks * a block's chunks, bytes]. Rows of either may lie apart.
using ByteRows = nb::ndarray<uint8_t, nb::ndim<2>, nb::device::cpu>;
void regroup_plane(ByteRows plane, int width, int run, ByteRows runs) {
  const size_t run_bytes = runs.shape(1);
  require(width > 0 && 8 % width == 0 && run > 0 && int(run_bytes) == kChunk * width / 8 &&
              plane.shape(1) % run == 0 && plane.shape(1) % run_bytes == 0 && plane.size() == runs.size() &&
              plane.stride(1) == 1 && runs.stride(1) == 1,
          "the runs don't fit the plane");
  const PlaneMove move{plane.data(),
                       runs.data(),
                       plane.shape(0),
                       size_t(plane.stride(0)),
                       size_t(runs.stride(0)),
                       int(plane.shape(1) / run_bytes),
                       width,
                       run};
  nb::gil_scoped_release released;
  run % 4 ? regroup_bits<uint8_t>(move) : regroup_bits<uint32_t>(move);
}

// A row of `memory` is one pod's entry.
void open_ledger(CoreLedger* ledger, Array<uint8_t, nb::shape<-1, sizeof(CoreLedger::Entry)>> memory,
                 size_t pod, int num_cores) {
  require(pod < memory.shape(0), "the ledger has no entry for this pod");
  new (ledger)
      CoreLedger({reinterpret_cast<CoreLedger::Entry*>(memory.data()), memory.shape(0)}, pod, num_cores);
}

}  // namespace

NB_MODULE(_core, m) {
  nb::set_leak_warnings(false);  // a pod keeps its model until the process ends
  m.attr("STRIP") = kStrip;
  m.attr("PANEL") = kPanel;
  m.def("supported_isas", supported_isas);
  m.def("keyed_sums", keyed_sums, "rows"_a, "keys"_a, in_place("sums"));
  m.def("regroup_plane", regroup_plane, in_place("plane"), "width"_a, "run"_a, in_place("runs"));
  m.def("read_slots", copy_kv<Direction::kToRows>, in_place("storage"), "head_dim"_a, "slots"_a,
        in_place("rows"));
  m.def("write_slots", copy_kv<Direction::kToTiles>, in_place("storage"), "head_dim"_a, "slots"_a, "rows"_a);

  nb::class_<CoreLedger>(m, "CoreLedger")
      .def("__init__", open_ledger, in_place("memory"), "pod"_a, "num_cores"_a, nb::keep_alive<1, 2>())
      .def_prop_ro_static("ENTRY_BYTES", [](nb::handle) { return sizeof(CoreLedger::Entry); });

  nb::class_<Runtime>(m, "Runtime")
      .def(nb::init<const std::string&, int, std::optional<CoreLedger>>(), "isa"_a, "num_threads"_a,
           "ledger"_a = nb::none(), nb::keep_alive<1, 4>())
      .def("sample", sample, "logits"_a, "settings"_a, in_place("token_ids"))
      .def("score", score, "logits"_a, in_place("token_ids"), in_place("logprobs"));

  bind_lane(m);
  bind_program(m);
}

}  // namespace kvrelay
