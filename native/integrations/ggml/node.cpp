#include "node.h"

#include <algorithm>
#include <cstring>
#include <iterator>

namespace fatattn_ggml {
namespace {

// Zero for a type that fatattn lacks.
fatattn_type format_of(const ggml_tensor& tensor) {
  switch (tensor.type) {
    case GGML_TYPE_F32: return FATATTN_F32;
    case GGML_TYPE_F16: return FATATTN_F16;
    case GGML_TYPE_BF16: return FATATTN_BF16;
    case GGML_TYPE_F8_E4M3: return FATATTN_E4M3;
    case GGML_TYPE_Q8_0: return FATATTN_Q8_0;
    case GGML_TYPE_Q5_1: return FATATTN_Q5_1;
    case GGML_TYPE_Q5_0: return FATATTN_Q5_0;
    case GGML_TYPE_Q4_1: return FATATTN_Q4_1;
    case GGML_TYPE_Q4_0: return FATATTN_Q4_0;
    case GGML_TYPE_I32: return FATATTN_I32;
    default: return 0;
  }
}

float parameter(const ggml_tensor& node, Parameter which) {
  float value;
  std::memcpy(&value, &node.op_params[which], sizeof value);
  return value;
}

template <class Entry, size_t kSize>
bool is_empty_from(const Entry (&entries)[kSize], int first) {
  return std::all_of(entries + first, std::end(entries), [](Entry entry) { return !entry; });
}

// `axes` are ggml's, which count from the fastest.
template <class Address>
fatattn_tensor view(const ggml_tensor& tensor, std::initializer_list<int> axes, Address address) {
  fatattn_tensor result{address(tensor), format_of(tensor), 0, {}, {}};
  for (const int axis : axes) {
    result.shape[result.rank] = tensor.ne[axis];
    result.strides[result.rank++] = int64_t(tensor.nb[axis]);
  }
  if (ggml_blck_size(tensor.type) > 1) {
    result.type = FATATTN_U8;
    result.shape[result.rank - 1] = int64_t(ggml_row_size(tensor.type, tensor.ne[0]));
    result.strides[result.rank - 1] = 1;
  }
  return result;
}

template <class Address>
fatattn_attention_args arguments_at(const ggml_tensor& node, Address address) {
  const auto source = [&](Source which, std::initializer_list<int> axes) {
    return node.src[which] ? view(*node.src[which], axes, address) : fatattn_tensor{};
  };
  // With a list of rows, each row is a page of one token. Axis 3 then has size one.
  const auto cache = [&](Source which) {
    return node.src[kKvRows] ? source(which, {1, 3, 2, 0}) : source(which, {3, 1, 2, 0});
  };
  fatattn_attention_args args{};
  args.struct_size = sizeof args;
  args.q = source(kQ, {3, 1, 2, 0});
  args.k = cache(kK);
  args.v = cache(kV);
  args.k_format = format_of(*node.src[kK]);
  args.v_format = format_of(*node.src[kV]);
  args.out = view(node, {3, 2, 1, 0}, address);
  // The list's padding is -1 and masked. A GPU clamps it to a row of the cache.
  args.page_table = source(kKvRows, {1, 0});
  // Causality, windows and lengths are all in the mask, which may have rows to spare.
  args.mask = source(kMask, {3, 2, 1, 0});
  args.mask.shape[2] = std::min(args.mask.shape[2], args.q.shape[1]);
  args.sinks = source(kSinks, {0});
  args.present = FATATTN_HAS_SCALE;
  args.scale = parameter(node, kScale);
  args.softcap = parameter(node, kSoftcap);
  return args;
}

}  // namespace

const char* refusal(const ggml_tensor& node) {
  if (!is_empty_from(node.src, kKnownSources) || !is_empty_from(node.op_params, kKnownParameters))
    return "it has an argument from a later ggml";
  // ggml scales the mask by each head's slope, since a cell's index is not its position.
  if (parameter(node, kMaxBias) != 0) return "it has ggml's form of ALiBi";
  for (const ggml_tensor* cache : {node.src[kK], node.src[kV]}) {
    if (!format_of(*cache)) return "fatattn lacks its cache's type";
    if (ggml_blck_size(cache->type) > 1 && cache->nb[0] != ggml_type_size(cache->type))
      return "the blocks of a row of its cache are not side by side";
  }
  if (const ggml_tensor* mask = node.src[kMask]) {
    for (const int axis : {2, 3}) {
      if (mask->ne[axis] != 1 && mask->ne[axis] != node.src[kQ]->ne[axis])
        return "its mask repeats in cycles over heads or sequences";
    }
  }
  return nullptr;
}

fatattn_attention_args arguments(const ggml_tensor& node) {
  return arguments_at(node, [](const ggml_tensor& tensor) { return tensor.data; });
}

fatattn_attention_args unplaced_arguments(const ggml_tensor& node) {
  // ggml aligns every tensor but a view. MLA's values are a view of its keys.
  const auto root = [](const ggml_tensor& tensor) {
    return tensor.view_src ? tensor.view_src : &tensor;
  };
  return arguments_at(node, [&](const ggml_tensor& tensor) {
    const bool shares_keys = root(tensor) == root(*node.src[kK]);
    return reinterpret_cast<void*>((shares_keys ? 0 : size_t{1} << 48) + tensor.view_offs);
  });
}

}  // namespace fatattn_ggml
