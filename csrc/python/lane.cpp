// The lane and the drafter, as Python sees them.
#include "lane/lane.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>

#include "lane/drafter.h"
#include "python/buffers.h"

namespace kvrelay {
namespace {

using Tokens = std::vector<int32_t>;
using Seconds = std::chrono::duration<double>;

// From a Table of lane.py.
TableSpec spec_of(nb::handle table) {
  const auto ints = [&](const char* name) { return field<std::vector<int64_t>>(table, name); };
  TableSpec spec{field<RowFormat>(table, "format"),
                 field<int>(table, "row_values"),
                 {},
                 ints("multipliers"),
                 ints("head_sizes"),
                 ints("head_offsets")};
  for (nb::handle shard : table.attr("shards")) {
    const auto path = nb::cast<nb::bytes>(nb::module_::import_("os").attr("fsencode")(shard.attr("path")));
    spec.shards.push_back({path.c_str(), field<uint64_t>(shard, "offset"), field<int64_t>(shard, "rows")});
  }
  return spec;
}

void make_lane(Lane* lane, nb::iterable tables, int eos, int vocab_size, int max_tokens, int max_sequences,
               int max_decode_tokens, int num_ranks, size_t cache_bytes, double spin_s, double timeout_s) {
  std::vector<TableSpec> specs;
  for (nb::handle table : tables) specs.push_back(spec_of(table));
  const auto time = [](double seconds) {
    return std::chrono::duration_cast<Clock::duration>(Seconds(seconds));
  };
  new (lane) Lane(std::move(specs), {eos, vocab_size, max_tokens, max_sequences, max_decode_tokens, num_ranks,
                                     cache_bytes, time(spin_s), time(timeout_s)});
}

void submit(Lane& lane, Ints token_ids, Ints query_starts, Ints context) {
  const auto span = [](const Ints& ints) { return Lane::Tokens(ints.data(), ints.size()); };
  nb::gil_scoped_release released;
  lane.submit(span(token_ids), span(query_starts), span(context));
}

// A view that keeps the lane alive.
nb::ndarray<nb::numpy, const uint8_t> result(const Lane& lane, int rank, int index) {
  const Table& table = lane.table(index);
  return {lane.result(rank, index),
          {size_t(lane.max_tokens()), size_t(table.num_heads()), table.row_bytes()},
          nb::find(lane)};
}

nb::ndarray<nb::numpy, uint8_t> shared_memory(const Lane& lane) {
  return {lane.shared_memory().data(), {lane.shared_memory().size()}, nb::find(lane)};
}

std::map<int, std::string> faults(const Lane& lane, int rank) {
  std::map<int, std::string> by_token;
  for (const TokenFault& fault : lane.faults(rank)) by_token.try_emplace(fault.token, fault.message());
  return by_token;
}

}  // namespace

void bind_lane(nb::module_& module) {
  nb::exception<LaneError>(module, "LaneError");
  nb::enum_<RowFormat>(module, "RowFormat")
      .value("FLOAT32", RowFormat::kFloat32)
      .value("FLOAT16", RowFormat::kFloat16)
      .value("BFLOAT16", RowFormat::kBfloat16)
      .value("FP8", RowFormat::kFp8)
      .value("IQ4_NL", RowFormat::kIq4Nl);
  module.attr("LANE_COUNTERS") =
      std::vector<std::string>(Lane::kCounterNames.begin(), Lane::kCounterNames.end());
  module.attr("LANE_OUTCOMES") = int(Lane::kNumOutcomes);
  module.attr("IQ4_LEVELS") = std::vector<int>(std::begin(kIq4Levels), std::end(kIq4Levels));
  module.def("row_bytes", row_bytes, "format"_a, "values"_a);

  nb::class_<Lane>(module, "Lane")
      .def("__init__", make_lane, "tables"_a, "eos"_a, "vocab_size"_a, "max_tokens"_a, "max_sequences"_a,
           "max_decode_tokens"_a, "num_ranks"_a, "cache_bytes"_a, "spin_s"_a, "timeout_s"_a)
      .def("submit", submit, "token_ids"_a, "query_starts"_a, "context"_a)
      .def(
          "prefetch", [](Lane& lane, const Tokens& window) { lane.prefetch(window); }, "window"_a)
      .def("shared_memory", shared_memory)
      .def("shared_descriptor", &Lane::shared_descriptor)
      .def("layout", &Lane::layout, "rank"_a)
      .def("expect", &Lane::expect)
      .def("wait", &Lane::wait, "rank"_a, nb::call_guard<nb::gil_scoped_release>())
      .def("result", result, "rank"_a, "table"_a)
      .def("faults", faults, "rank"_a)
      .def("release", &Lane::release, "rank"_a)
      .def("counters", &Lane::counters);

  nb::class_<NgramDrafter>(module, "NgramDrafter")
      .def(
          "__init__", [](NgramDrafter* drafter, const Tokens& prompt) { new (drafter) NgramDrafter(prompt); },
          "prompt"_a)
      .def("__len__", &NgramDrafter::size)
      .def(
          "extend", [](NgramDrafter& drafter, const Tokens& tokens) { drafter.extend(tokens); },
          "generated"_a)
      .def("propose", &NgramDrafter::propose, "max_tokens"_a, "min_chance"_a);
}

}  // namespace kvrelay
