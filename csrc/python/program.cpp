// Records ops in a program: checks the shapes of their buffers, and turns them into kernel arguments.
#include <climits>
#include <cmath>

#include "lane/lane.h"
#include "python/matrix.h"

namespace kvrelay {
namespace {

using KvTiles = Array<nb::ndim<3>>;  // [heads, tiles, one tile]
using Groups = Array<int32_t, nb::ndim<2>>;
using States = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;  // some columns of the pool

template <class A>
auto* rows_of(const Program& program, const A& rows, size_t width) {
  require(rows.shape(0) >= size_t(program.max_rows()), "a buffer has fewer rows than the program");
  require(rows.shape(1) == width, "a buffer has the wrong width");
  return rows.data();
}

const int32_t* one_per_row(const Program& program, const Ints& values) {
  require(values.size() >= size_t(program.max_rows()), "a buffer has fewer rows than the program");
  return values.data();
}

Strided strided(nb::handle batch, const char* name, size_t min_size) {
  const auto values = field<nb::ndarray<int32_t, nb::ndim<1>, nb::device::cpu>>(batch, name);
  require(values.size() >= min_size, "a buffer has fewer rows than the program");
  return {values.data(), size_t(values.stride(0))};
}

Batch batch_of(const Program& program, nb::handle batch) {
  const auto ints = [&](const char* name) { return field<Ints>(batch, name); };
  return {ints("sizes").data(),
          one_per_row(program, ints("positions")),
          strided(batch, "slots", program.max_rows()),
          ints("query_starts").data(),
          strided(batch, "block_table", 0),
          ints("state_sources").data(),
          one_per_row(program, ints("state_targets")),
          field<int>(batch, "page_size")};
}

Rope rope_of(nb::handle rope, int head_dim) {
  const auto rotation = field<Array<float, nb::shape<-1, 2, -1>>>(rope, "rotation");
  require(2 * rotation.shape(2) <= size_t(head_dim), "the rope table is wider than a head");
  return {rotation.data(),
          vector_of(rope, "query_norm", head_dim),
          vector_of(rope, "key_norm", head_dim),
          vector_of(rope, "value_norm", head_dim),
          vector_of(rope, "query_gains", rotation.shape(0)),
          int(rotation.shape(0)),
          int(rotation.shape(2)),
          field<float>(rope, "eps")};
}

StateRegion region_of(const States& states, size_t width) {
  require(states.shape(1) == width && (width <= 1 || states.stride(1) == 1), "a state has the wrong size");
  return {states.data(), size_t(states.stride(0)), int(states.shape(0))};
}

Selection selection_of(const Program& program, const Groups& groups, int group_size, const Batch& batch,
                       int first = 0) {
  require(group_size > 0 && batch.page_size % group_size == 0, "a page must hold whole groups of keys");
  require(first == 0 || first == 1, "a sequence begins at position 0 or 1");
  return {rows_of(program, groups, groups.shape(1)), int(groups.shape(1)), group_size, first};
}

int query_heads(const Rows& queries, const KvLayer& kv) {
  require(queries.shape(1) % (kv.num_heads * kv.head_dim) == 0, "query heads must be a multiple of KV heads");
  return queries.shape(1) / kv.head_dim;
}

void embed(Program& program, nb::handle table, Ints token_ids, std::optional<int> first, Rows out) {
  const int width = field<int>(table, "inputs");
  require(nb::tuple(table.attr("parts")).size() == 1, "an embedding has one format");
  program.add(&KernelSet::embed,
              {part_of(table.attr("parts")[0], width), one_per_row(program, token_ids),
               rows_of(program, out, width), field<int>(table, "outputs"), width, first.value_or(-1)});
}

void linear(Program& program, Rows x, nb::handle matrix, Rows out) {
  const int count = field<int>(matrix, "num_groups");
  const int inputs = count * field<int>(matrix, "inputs"), outputs = count * field<int>(matrix, "outputs");
  for (LinearArgs args :
       products_of(matrix, rows_of(program, x, inputs), rows_of(program, out, outputs), count)) {
    args.out_stride = outputs;
    args.num_groups = count;
    program.add(&KernelSet::linear, args);
  }
}

void route(Program& program, Rows logits, nb::handle routing, std::optional<Ints> token_ids, Groups chosen,
           Rows weights) {
  using enum RouteArgs::Score;
  const int count = logits.shape(1), top_k = field<int>(routing, "top_k");
  const int num_groups = field<int>(routing, "num_groups"), top_groups = field<int>(routing, "top_groups");
  require(top_groups >= 1 && top_groups <= num_groups && count % num_groups == 0,
          "the groups don't fit the experts");
  require(num_groups == 1 || count >= 2 * num_groups, "a group needs two experts");
  require(top_k >= 1 && top_k <= count / num_groups * top_groups,
          "top_k must be from 1 to the number of experts");
  const auto score = named<RouteArgs::Score>(
      routing.attr("score"), {{"softmax", kSoftmax}, {"sigmoid", kSigmoid}, {"sqrtsoftplus", kSqrtSoftplus}});
  RouteArgs args{rows_of(program, logits, count),
                 vector_of(routing, "bias", count),
                 vector_of(routing, "scales", count),
                 rows_of(program, chosen, top_k),
                 rows_of(program, weights, top_k),
                 count,
                 top_k,
                 num_groups,
                 top_groups,
                 score,
                 field<bool>(routing, "normalize")};
  if (!routing.attr("table").is_none()) {
    const auto table = field<Groups>(routing, "table");
    require(token_ids && table.shape(1) == size_t(top_k), "a table needs tokens, and top_k experts for each");
    check_indexes(table.data(), table.size(), 0, count, "the table names no real expert");
    args.table = table.data();
    args.token_ids = one_per_row(program, *token_ids);
    args.vocab_size = table.shape(0);
  }
  program.add(&KernelSet::route, args);
}

template <class T>
using RoutePool = nb::ndarray<T, nb::ndim<2>, nb::device::cpu>;  // some columns of the pool

// It copies a few bytes for each row, so it needs neither an instruction set nor threads.
template <class T>
void store_routes(Program& program, Groups chosen, RoutePool<T> pool, nb::handle batch) {
  const size_t top_k = pool.shape(1), stride = pool.stride(0);
  require(top_k <= 1 || pool.stride(1) == 1, "a slot's experts must lie together");
  program.add([=, source = rows_of(program, chosen, top_k), target = pool.data(), num_slots = pool.shape(0),
               slots = strided(batch, "slots", program.max_rows())](int rows) {
    check_indexes(slots, rows, -1, num_slots, "a slot is outside the pool of routes");
    for (int row = 0; row < rows; ++row) {
      if (slots[row] >= 0) std::copy_n(source + row * top_k, top_k, target + slots[row] * stride);
    }
  });
  program.mark_store();
}

void experts(Program& program, Rows x, Groups chosen, Rows weights, nb::handle all, Rows hidden, Rows parts,
             Rows out) {
  const nb::object gate_up = all.attr("gate_up"), down = all.attr("down");
  const int count = field<int>(all, "count"), top_k = chosen.shape(1);
  const int width = field<int>(gate_up, "inputs"), mlp_width = field<int>(gate_up, "outputs");
  require(field<bool>(gate_up, "gated") && field<int>(down, "inputs") == mlp_width &&
              field<int>(down, "outputs") == width,
          "an expert's two matrices don't fit together");
  float *inner = rows_of(program, hidden, top_k * mlp_width),
        *results = rows_of(program, parts, top_k * width);
  program.add(&KernelSet::experts,
              {products_of(gate_up, rows_of(program, x, width), inner, count),
               products_of(down, inner, results, count), rows_of(program, chosen, top_k),
               rows_of(program, weights, top_k), results, rows_of(program, out, width), width, count, top_k});
}

void add_rms_norm(Program& program, Rows residual, std::optional<Rows> update, Floats weight, float eps,
                  int num_streams, Rows out) {
  const int width = weight.size();
  require(num_streams > 0 && width % num_streams == 0, "the streams must be equally wide");
  program.add(&KernelSet::add_rms_norm,
              {rows_of(program, residual, width), update ? rows_of(program, *update, width) : nullptr,
               weight.data(), rows_of(program, out, width), width, num_streams, eps});
}

bool widths_fit(Pointwise op, const int (&in)[3], int out, int num_heads) {
  switch (op) {
    case Pointwise::kRepeat:
      return in[0] && out % in[0] == 0;
    case Pointwise::kGate:
      return in[0] && in[0] == in[1] && in[0] % out == 0;
    case Pointwise::kInject:
      return in[0] * in[1] == out;
    case Pointwise::kMatchGate:
      return in[0] == out && in[1] == out && in[2] && out % in[2] == 0;
    case Pointwise::kJoinHeads:
      return in[0] + in[1] == out && num_heads > 0 && in[0] % num_heads == 0 && in[1] % num_heads == 0;
    default:
      return in[0] == out;
  }
}

void pointwise(Program& program, Pointwise op, const nb::list& inputs, Rows out, float scale, float gain,
               int num_heads) {
  PointwiseArgs args{op,    {},   {},       rows_of(program, out, out.shape(1)), int(out.shape(1)),
                     scale, gain, num_heads};
  require(inputs.size() <= std::size(args.inputs), "too many inputs");
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto input = nb::cast<Rows>(inputs[i], /*convert=*/false);
    args.input_widths[i] = input.shape(1);
    args.inputs[i] = rows_of(program, input, input.shape(1));
  }
  require(widths_fit(op, args.input_widths, args.width, num_heads), "a buffer has the wrong width");
  program.add(&KernelSet::pointwise, args);
}

void rotate_queries(Program& program, Rows queries, nb::handle rope, int head_dim, bool quantized,
                    nb::handle batch, Rows out) {
  const int heads = queries.shape(1) / head_dim;
  const KvLayer no_keys{nullptr, Dtype::kFloat32, quantized, 0, 0, head_dim};
  program.add(&KernelSet::rope_store,
              {rows_of(program, queries, heads * head_dim), rope_of(rope, head_dim),
               rows_of(program, out, heads * head_dim), no_keys, batch_of(program, batch), heads});
}

void rope_store(Program& program, Rows qkv, nb::handle rope, KvTiles tiles, int head_dim, nb::handle batch,
                Rows queries) {
  const KvLayer kv = layer_of(tiles, head_dim);
  const int heads = query_heads(queries, kv);
  program.add(&KernelSet::rope_store,
              {rows_of(program, qkv, (heads + 2 * kv.num_heads) * head_dim), rope_of(rope, head_dim),
               rows_of(program, queries, heads * head_dim), kv, batch_of(program, batch), heads});
  program.mark_store();
}

void select_keys(Program& program, Rows queries, Rows keys, nb::handle indexer, Array<nb::ndim<2>> pool,
                 States tails, nb::handle batch, Groups out) {
  const int group_size = field<int>(indexer, "group_size"), key_slots = field<int>(indexer, "key_slots");
  const int dim = keys.shape(1), heads = queries.shape(1) / dim;
  require(pool.shape(1) * key_slots >= size_t(dim), "a group's slots are too small for its key");
  const Batch own = batch_of(program, batch);
  program.add(&KernelSet::select_keys,
              {rows_of(program, queries, heads * dim), rows_of(program, keys, dim),
               rope_of(indexer.attr("rope"), dim), pool.data(), dtype_of(pool),
               region_of(tails, (group_size - 1) * dim), own,
               selection_of(program, out, group_size, own, field<int>(indexer, "first")), heads, dim,
               int(pool.shape(0)), int(pool.shape(1)), key_slots});
  program.mark_store();
}

// All but where the keys are.
AttentionArgs attention_args(const Program& program, const Rows& queries, const KvLayer& kv,
                             const Batch& batch, int value_dim, nb::handle params, const Rows& out) {
  const int heads = query_heads(queries, kv);
  const float scale =
      nb::cast<std::optional<float>>(params.attr("scale")).value_or(1 / std::sqrt(float(kv.head_dim)));
  const int window = nb::cast<std::optional<int>>(params.attr("window")).value_or(INT_MAX);
  require(scale > 0 && window > 0, "the scale and the window must be positive");
  return {rows_of(program, queries, heads * kv.head_dim),
          rows_of(program, out, heads * value_dim),
          kv,
          batch,
          heads,
          Selection{},
          scale,
          window,
          field<int>(params, "first"),
          vector_of(params, "sinks", heads),
          value_dim};
}

void attention(Program& program, Rows queries, KvTiles tiles, int head_dim, nb::handle batch,
               std::optional<Groups> groups, int group_size, nb::handle params, Rows out) {
  AttentionArgs args = attention_args(program, queries, layer_of(tiles, head_dim), batch_of(program, batch),
                                      head_dim, params, out);
  require(args.window == INT_MAX || !groups, "sparse attention has no window");
  if (groups) args.selection = selection_of(program, *groups, group_size, args.batch, args.first);
  program.add(&KernelSet::attention, args);
}

Entries entries_of(const Program& program, nb::handle entries) {
  const auto pool = field<Array<nb::ndim<2>>>(entries, "pool");
  const Batch batch = batch_of(program, entries.attr("batch"));
  const int dim = field<int>(entries, "dim"), ratio = field<int>(entries, "ratio");
  require(ratio > 0 && batch.page_size % ratio == 0 && pool.shape(0) % ratio == 0,
          "a page must hold whole entries");
  require(dim > 0 && pool.shape(1) * ratio >= size_t(dim), "an entry's slots are too small for it");
  return {pool.data(), dtype_of(pool), batch, int(pool.shape(0)), int(pool.shape(1)), dim, ratio};
}

LatentRope latent_rope_of(nb::handle rope, int dim) {
  const auto rotation = field<Array<float, nb::shape<-1, 2, -1>>>(rope, "rotation");
  const int norm_width = rope.attr("norm").is_none() ? 0 : field<Floats>(rope, "norm").size();
  require(2 * rotation.shape(2) <= size_t(dim) && norm_width <= dim,
          "the rope or its norm is wider than a head");
  return {rotation.data(),
          vector_of(rope, "norm", norm_width),
          int(rotation.shape(0)),
          int(rotation.shape(2)),
          norm_width,
          field<float>(rope, "eps"),
          field<bool>(rope, "interleaved"),
          field<bool>(rope, "backward")};
}

void turn_heads(Program& program, Rows x, nb::handle rope, int dim, Ints positions, Rows out) {
  require(dim > 0, "a head must have values");
  const int heads = x.shape(1) / dim;
  program.add(&KernelSet::turn_heads,
              {rows_of(program, x, heads * dim), latent_rope_of(rope, dim), one_per_row(program, positions),
               rows_of(program, out, heads * dim), heads, dim});
}

void store_entries(Program& program, Rows x, nb::handle rope, nb::handle entries) {
  const Entries own = entries_of(program, entries);
  program.add(&KernelSet::store_entries, {rows_of(program, x, own.dim), latent_rope_of(rope, own.dim), own});
  program.mark_store();
}

void compress(Program& program, Rows x, nb::handle compressor, States states, nb::handle batch, Rows out) {
  const auto bias = field<Rows>(compressor, "bias");
  const int dim = field<int>(compressor, "dim"), width = bias.shape(1);
  require(dim > 0 && bias.shape(0) > 0 && (width == dim || width == 2 * dim),
          "a compressor has one part or two");
  program.add(&KernelSet::compress,
              {rows_of(program, x, 2 * width), bias.data(), rows_of(program, out, dim),
               region_of(states, 3 * width), batch_of(program, batch), dim, int(bias.shape(0)), width / dim});
  program.mark_store();
}

void select_entries(Program& program, Rows queries, Rows weights, nb::handle keys, Groups out) {
  const Entries own = entries_of(program, keys);
  const int heads = weights.shape(1);
  program.add(&KernelSet::select_entries,
              {rows_of(program, queries, heads * own.dim), rows_of(program, weights, heads), own,
               selection_of(program, out, own.ratio, own.batch), heads});
}

void latent_attention(Program& program, Rows queries, nb::handle latents, int value_dim, nb::handle params,
                      nb::handle compressed, std::optional<Groups> groups, Rows out) {
  const Entries own = entries_of(program, latents);
  require(own.ratio == 1 && value_dim > 0 && value_dim <= own.dim,
          "each token has a latent, with its value in it");
  const KvLayer shape{nullptr, own.dtype, false, 1, 0, own.dim};
  AttentionArgs args = attention_args(program, queries, shape, own.batch, value_dim, params, out);
  args.latents = own;
  if (!compressed.is_none()) {
    const Entries& more = args.compressed.emplace(entries_of(program, compressed));
    require(more.dim == own.dim && more.dtype == own.dtype, "compressed entries must be like the latents");
    if (groups) args.selection = selection_of(program, *groups, more.ratio, more.batch);
  }
  program.add(&KernelSet::attention, args);
}

StreamArgs stream_args(const Program& program, const Rows& streams, const Rows& logits, nb::handle mixing,
                       const Rows& x) {
  const int count = field<int>(mixing, "num_streams"), width = x.shape(1), num_logits = logits.shape(1);
  require(count > 0 && num_logits >= count, "each stream needs a logit");
  return {rows_of(program, streams, count * width),
          rows_of(program, logits, num_logits),
          rows_of(program, x, width),
          width,
          count,
          num_logits,
          field<int>(mixing, "rounds"),
          field<float>(mixing, "eps")};
}

void read_streams(Program& program, Rows streams, Rows logits, nb::handle mixing, Rows out) {
  program.add(&KernelSet::read_streams, stream_args(program, streams, logits, mixing, out));
}

void mix_streams(Program& program, Rows streams, Rows logits, nb::handle mixing, Rows update) {
  const StreamArgs args = stream_args(program, streams, logits, mixing, update);
  require(args.num_logits == args.num_streams * (2 + args.num_streams), "a buffer has the wrong width");
  program.add(&KernelSet::mix_streams, args);
}

void conv(Program& program, Rows x, Rows weight, int dilation, States states, nb::handle batch, Rows out) {
  const int taps = weight.shape(0), width = weight.shape(1);
  program.add(&KernelSet::conv, {rows_of(program, x, width), weight.data(), rows_of(program, out, width),
                                 region_of(states, size_t(taps - 1) * dilation * width),
                                 batch_of(program, batch), width, taps, dilation});
  program.mark_store();
}

void delta_rule(Program& program, Rows qkv, Rows rates, Rows gates, nb::handle rule, States states,
                nb::handle batch, Rows out) {
  const int key_heads = field<int>(rule, "num_key_heads"), heads = field<int>(rule, "num_heads");
  const int key_dim = field<int>(rule, "key_dim"), value_dim = field<int>(rule, "value_dim"),
            width = heads * value_dim;
  require(key_heads > 0 && heads % key_heads == 0, "value heads must be a multiple of key heads");
  program.add(
      &KernelSet::delta_rule,
      {rows_of(program, qkv, 2 * key_heads * key_dim + width), rows_of(program, rates, 2 * heads),
       rows_of(program, gates, width), vector_of(rule, "forget_scale", heads),
       vector_of(rule, "forget_bias", heads), vector_of(rule, "norm", value_dim),
       rows_of(program, out, width), region_of(states, size_t(width) * key_dim), batch_of(program, batch),
       key_heads, heads, key_dim, value_dim, field<float>(rule, "eps"), field<bool>(rule, "sigmoid_gate")});
  program.mark_store();
}

void request_ngrams(Program& program, Lane& lane, nb::handle batch) {
  const int32_t* token_ids = one_per_row(program, field<Ints>(batch, "token_ids"));
  const int32_t* context = field<Ints>(batch, "ngram_context").data();
  program.add([&lane, token_ids, context, own = batch_of(program, batch)](size_t rows) {
    const size_t sequences = own.sizes[0];
    lane.submit({token_ids, rows}, {own.query_starts, sequences + 1},
                {context, sequences * lane.context_length()});
  });
}

void await_ngrams(Program& program, Lane& lane) {
  program.add([&lane](int) { lane.wait(0); });
}

// `raw` is [tokens, heads, one row's bytes].
void dequantize(Program& program, Array<const uint8_t, nb::ndim<3>> raw, nb::handle table, Rows out) {
  const auto format = field<RowFormat>(table, "format");
  const int num_heads = raw.shape(1), values = field<int>(table, "row_values");
  require(raw.shape(2) == row_bytes(format, values), "the rows don't fit their table");
  program.add(&KernelSet::dequantize,
              {reinterpret_cast<const std::byte*>(raw.data()), format, field<float>(table, "scale"),
               rows_of(program, out, num_heads * values), num_heads, values});
}

// Ends a segment: between two of them, Python has its turn.
void call(Program& program, nb::callable function) {
  program.add([function](int rows) {
    nb::gil_scoped_acquire held;
    function(rows);
  });
}

}  // namespace

void bind_program(nb::module_& module) {
  nb::enum_<Pointwise>(module, "Pointwise")
      .value("ADD", Pointwise::kAdd)
      .value("MULTIPLY", Pointwise::kMultiply)
      .value("SCALE", Pointwise::kScale)
      .value("SILU", Pointwise::kSilu)
      .value("REPEAT", Pointwise::kRepeat)
      .value("GATE", Pointwise::kGate)
      .value("INJECT", Pointwise::kInject)
      .value("MATCH_GATE", Pointwise::kMatchGate)
      .value("JOIN_HEADS", Pointwise::kJoinHeads);

  const auto x = in_place("x"), out = in_place("out"), states = in_place("states"), tiles = in_place("tiles");
  const auto queries = in_place("queries"), qkv = in_place("qkv"), weight = in_place("weight");
  nb::class_<Program>(module, "Program")
      .def(nb::init<Runtime&, int>(), "runtime"_a, "max_rows"_a, nb::keep_alive<1, 2>())
      .def("embed", embed, "table"_a, in_place("token_ids"), "first"_a.none(), out)
      .def("linear", linear, x, "matrix"_a, out)
      .def("route", route, in_place("logits"), "routing"_a, in_place("token_ids").none(), in_place("chosen"),
           in_place("weights"))
      .def("store_routes", store_routes<uint8_t>, in_place("chosen"), in_place("pool"), "batch"_a)
      .def("store_routes", store_routes<int16_t>, in_place("chosen"), in_place("pool"), "batch"_a)
      .def("experts", experts, x, in_place("chosen"), in_place("weights"), "experts"_a, in_place("hidden"),
           in_place("parts"), out)
      .def("add_rms_norm", add_rms_norm, x, in_place("update").none(), weight, "eps"_a, "num_streams"_a, out)
      .def("pointwise", pointwise, "op"_a, "inputs"_a, out, "scale"_a = 1.f, "gain"_a = 1.f,
           "num_heads"_a = 1)
      .def("rotate_queries", rotate_queries, queries, "rope"_a, "head_dim"_a, "quantized"_a, "batch"_a, out)
      .def("rope_store", rope_store, qkv, "rope"_a, tiles, "head_dim"_a, "batch"_a, out)
      .def("select_keys", select_keys, queries, in_place("keys"), "indexer"_a, in_place("pool"), states,
           "batch"_a, out)
      .def("attention", attention, queries, tiles, "head_dim"_a, "batch"_a, in_place("groups").none(),
           "group_size"_a, "params"_a, out)
      .def("turn_heads", turn_heads, x, "rope"_a, "dim"_a, in_place("positions"), out)
      .def("store_entries", store_entries, x, "rope"_a, "entries"_a)
      .def("compress", compress, x, "compressor"_a, states, "batch"_a, out)
      .def("select_entries", select_entries, queries, in_place("weights"), "keys"_a, out)
      .def("latent_attention", latent_attention, queries, "latents"_a, "value_dim"_a, "params"_a,
           "compressed"_a.none(), in_place("groups").none(), out)
      .def("read_streams", read_streams, in_place("streams"), in_place("logits"), "mixing"_a, out)
      .def("mix_streams", mix_streams, in_place("streams"), in_place("logits"), "mixing"_a,
           in_place("update"))
      .def("conv", conv, x, weight, "dilation"_a, states, "batch"_a, out)
      .def("delta_rule", delta_rule, qkv, in_place("rates"), in_place("gates"), "rule"_a, states, "batch"_a,
           out)
      .def("request_ngrams", request_ngrams, "lane"_a, "batch"_a, nb::keep_alive<1, 2>())
      .def("await_ngrams", await_ngrams, "lane"_a, nb::keep_alive<1, 2>())
      .def("dequantize", dequantize, in_place("raw"), "table"_a, out)
      .def("call", call, "function"_a)
      .def("run", &Program::run, "rows"_a, "stores_only"_a, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace kvrelay
