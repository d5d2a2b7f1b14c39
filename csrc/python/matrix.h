// Reads and checks the `Matrix` of weights.py and the `QuantFormat` of formats.py.
#pragma once

#include <algorithm>

#include "python/buffers.h"

namespace kvrelay {

// The value that a table gives for a name.
template <class T>
T named(nb::handle name, std::initializer_list<std::pair<const char*, T>> table) {
  for (const auto& [key, value] : table) {
    if (name.equal(nb::str(key))) return value;
  }
  throw std::invalid_argument("the native kernels have no " + nb::cast<std::string>(name));
}

inline Activation activation_of(nb::handle activation) {
  using enum Activation::Function;
  const auto function =
      named<Activation::Function>(activation.attr("function"), {{"identity", kIdentity},
                                                                {"silu", kSilu},
                                                                {"gelu", kGelu},
                                                                {"clamped_silu", kClampedSilu},
                                                                {"soft_cap", kSoftCap}});
  return {function, field<float>(activation, "limit"), field<float>(activation, "slope"),
          field<float>(activation, "up_offset")};
}

inline QuantFormat format_of(nb::handle given) {
  using enum QuantFormat::Number;
  using Type = std::pair<QuantFormat::Number, int>;  // and its size
  const auto type = [&](const char* name) {
    return named<Type>(nb::str(nb::handle(nb::getattr(given, name))), {{"None", {kNone, 0}},
                                                                       {"torch.int8", {kInt8, 1}},
                                                                       {"torch.float8_e4m3fn", {kE4m3, 1}},
                                                                       {"e4m3", {kE4m3, 1}},
                                                                       {"torch.float16", {kFloat16, 2}},
                                                                       {"float16", {kFloat16, 2}},
                                                                       {"torch.bfloat16", {kBfloat16, 2}},
                                                                       {"torch.float32", {kFloat32, 4}}});
  };
  const auto is_among = [](int value, std::initializer_list<int> known) {
    return std::ranges::count(known, value) > 0;
  };
  QuantFormat format{};
  format.bits = field<int>(given, "bits");
  format.span = field<int>(given, "span");
  format.block = field<int>(given, "block");
  format.zero = field<int>(given, "zero");
  const auto [float_codes, code_bytes] = type("float_codes");
  format.float_codes = float_codes;
  require((code_bytes ? format.bits == 8 * code_bytes : is_among(format.bits, {2, 3, 4, 5, 6, 8})) &&
              is_among(format.span, {16, 32, 64, 128}) && is_among(format.block, {32, 64, 128, 256}) &&
              format.span <= format.block,
          "the native kernels have no such format");

  format.highest_level = (1 << format.bits) - 1;
  if ((format.has_levels = !given.attr("levels").is_none())) {
    const auto levels = field<std::vector<uint8_t>>(given, "levels");
    require(format.bits == 4 && levels.size() == 16, "only 4-bit codes can have a table of levels");
    format.highest_level = *std::ranges::max_element(levels);
    std::ranges::copy(levels, format.levels);
  }
  require(code_bytes || (format.zero >= 0 && format.zero <= 128 && format.highest_level - format.zero <= 127),
          "levels must fit int8");

  int offset = 0;
  const auto next_field = [&](Type type, int count) {
    return QuantFormat::Field{count ? type.first : kNone,
                              std::exchange(offset, offset + count * type.second)};
  };
  const int num_spans = format.block / format.span;
  format.scales = next_field(type("scale_dtype"), 1);
  format.mins = next_field(type("scale_dtype"), field<bool>(given, "has_mins"));
  format.sub_scales = next_field(type("sub_scale_dtype"), num_spans);
  format.sub_mins = next_field({kUint8, 1}, field<bool>(given, "has_sub_mins") * num_spans);
  format.codes_offset = offset;
  format.block_bytes = offset + format.block * format.bits / 8;
  return format;
}

// `count` matrices lie end to end.
inline MatrixPart part_of(nb::handle given, int inputs, int count = 1) {
  const auto data = field<Array<>>(given, "data");
  MatrixPart part{};
  part.data = static_cast<const std::byte*>(data.data());
  part.num_panels = ceil_div(field<int>(given, "rows"), kPanel);
  part.bias = vector_of(given, "bias", size_t(count) * part.num_panels * kPanel);
  if (given.attr("format").is_none()) {
    part.dtype = dtype_of(data);
  } else {
    part.format = format_of(given.attr("format"));
    part.rounds_inputs =
        field<bool>(given, "rounds_inputs") && part.format->float_codes == QuantFormat::Number::kNone;
  }
  part.depth = round_up(inputs, part.format ? part.format->block : kStrip);
  require(data.nbytes() == part.panel_bytes() * part.num_panels * count,
          "the packed matrix has the wrong size");
  if (!given.attr("order").is_none()) {
    const auto order = field<Array<int32_t>>(given, "order");
    require(order.size() == size_t(count) * inputs, "the order of inputs has the wrong size");
    check_indexes(order.data(), order.size(), 0, inputs, "the order names no real input");
    part.order = order.data();
  }
  return part;
}

// A call for each part of the matrix, to be made in turn.
inline std::vector<LinearArgs> products_of(nb::handle matrix, const float* x, float* out, int count = 1) {
  using enum LinearArgs::Role;
  const int inputs = field<int>(matrix, "inputs"), outputs = field<int>(matrix, "outputs");
  const bool gated = field<bool>(matrix, "gated"), is_whole = nb::tuple(matrix.attr("parts")).size() == 1;
  std::vector<LinearArgs> products;
  int first = 0;  // of the part's rows
  for (nb::handle part : matrix.attr("parts")) {
    const int rows = field<int>(part, "rows");
    const auto role = gated && is_whole ? kGateAndUp : first >= outputs ? kUp : kPlain;
    require(role != kPlain || first + rows <= outputs, "a gate and its up rows share a part with another's");
    products.push_back({part_of(part, inputs, count), role, activation_of(matrix.attr("activation")), x,
                        out + first % outputs, inputs, role == kGateAndUp ? outputs : rows, outputs});
    first += rows;
  }
  require(first == outputs * (1 + gated), "the parts don't add up to the matrix");
  return products;
}

}  // namespace kvrelay
