#include "ops/attention/prefill/slabs.h"

#include "ops/attention/common/constraints.h"
#include "ops/attention/common/workspace.h"

namespace fatattn {
namespace {

// A slab grows past the first, which about stays in L2, only to hold one head.
constexpr double kUsualBytes = 32 << 20, kMostBytes = 128 << 20;
// Before it are the flag for a spill, the offsets, and room to align it.
constexpr int kMostRequests = 16000, kHeaderBytes = 64 << 10, kAlignment = 128;
// Without a hint, most of the room for keys is likely to be empty, and so are small rounds.
constexpr int kFewestUnhintedRows = 8192;

// Of one request and KV head, from which a slab saves more than it costs.
struct Threshold {
  int rows, keys;
};
constexpr Threshold kToConvert{512, 512}, kToGather{3072, 4096};

bool passes(const AttentionProblem& problem, Threshold threshold) {
  return problem.likely_queries * problem.group >= threshold.rows &&
         problem.likely_keys >= threshold.keys;
}

bool pays(const AttentionProblem& problem, bool gathers_slowly) {
  if (problem.is_latent || problem.lacks_room || has_f32_cache(problem)) return false;
  if (converts_cache(problem)) return passes(problem, kToConvert);
  return gathers_slowly && problem.page_size % 8 != 0 && passes(problem, kToGather);
}

bool has_whole_words(const RowLayout& layout) {
  return layout.alignment >= 4 && row_bytes(layout.format, layout.channels) % 4 == 0;
}

int token_bytes(const AttentionProblem& problem) {
  return 2 * (problem.dim() + problem.value_dim());
}

int64_t copied_keys(const AttentionProblem& problem, bool trims, int64_t queries, int64_t keys) {
  return trims ? fk::min(keys, problem.window_left + queries) : keys;
}

int largest_divisor(int64_t count, int64_t most) {
  int divisor = int(fk::clamp<int64_t>(most, 1, count));
  while (count % divisor) --divisor;
  return divisor;
}

// All rounds share one plan. If no large count divides the batch, the last repeats a few requests.
int requests_per_round(int64_t batch, int64_t most) {
  most = fk::clamp<int64_t>(most, 1, fk::min<int64_t>(batch, kMostRequests));
  const int divisor = largest_divisor(batch, most);
  return 4 * divisor >= most ? divisor : int(ceil_div(batch, ceil_div(batch, most)));
}

}  // namespace

uint64_t slab_bytes(const AttentionProblem& problem, const TunedTarget& target) {
  if (!has_tier(target.sm, Tier::kMma) || !pays(problem, has_tier(target.sm, Tier::kWgmma)))
    return 0;
  const double head = double(problem.batch) * double(problem.likely_keys) * token_bytes(problem);
  return kHeaderBytes +
         uint64_t(fk::min(head * problem.kv_heads, fk::clamp(head, kUsualBytes, kMostBytes)));
}

Slabs::Slabs(const Pass& pass, const TunedTarget& target, bool gathers_slowly) : Slabs() {
  const AttentionProblem& problem = pass.problem;
  if (pass.is_short || !pays(problem, gathers_slowly)) return;
  offset = tables_offset(problem, target);
  if (pass.is_spill || (problem.cu_seqlens_q && problem.batch > kMostRequests)) return;

  // Moving the tiles' edges would change the bits.
  trims = !problem.mask && !target.options.batch_invariant && !target.options.splits;
  const int64_t room = (slab_bytes(problem, target) - kHeaderBytes) / token_bytes(problem);
  const int64_t keys = copied_keys(problem, trims, pass.planned_queries, problem.likely_keys);
  const bool is_unhinted = problem.has_varying_lengths() && problem.likely_keys == problem.max_keys;
  if (keys > room && !is_unhinted) return;

  const auto total = [&](int64_t count, int64_t each) {
    return problem.cu_seqlens_k ? fk::min(count * each, problem.packed_keys) : count * each;
  };
  // Prompts are taken to be half as long as the longest.
  const int64_t prompts =
      problem.cu_seqlens_q
          ? fk::min(problem.batch, ceil_div(2 * problem.packed_queries, pass.planned_queries))
          : 1;
  const int64_t rows =
      (problem.cu_seqlens_q ? problem.packed_queries : pass.planned_queries) * problem.group;
  const int64_t fewest = is_unhinted ? ceil_div(kFewestUnhintedRows, rows) : 1;
  const int64_t streams = fk::max(room / fk::max<int64_t>(total(prompts, keys), 1), fewest);
  kv_heads = largest_divisor(problem.kv_heads, streams);
  requests = problem.cu_seqlens_q ? int(problem.batch)
                                  : requests_per_round(problem.batch, streams / kv_heads);
  tokens = int32_t(room / kv_heads);
  may_spill =
      total(requests, copied_keys(problem, trims, problem.max_queries, problem.max_keys)) > tokens;
  rounds = int32_t(problem.kv_heads / kv_heads * ceil_div(problem.batch, requests));
}

AttentionProblem Slabs::source(const AttentionProblem& whole, int round) const {
  const int head_rounds = whole.kv_heads / kv_heads;
  const int64_t request = fk::min(int64_t{round / head_rounds} * requests, whole.batch - requests);
  const int kv_head = round % head_rounds * kv_heads, head = kv_head * whole.group;
  AttentionProblem part = whole;
  part.batch = requests;
  part.kv_heads = kv_heads;
  part.heads = kv_heads * whole.group;
  if (round == 0) return part;

  for (Rows* rows : {&part.q, &part.out, &part.lse}) {
    if (rows->data) rows->data = rows->at<int64_t>(request, 0, head);
  }
  for (Rows* cache : {&part.k, &part.v})
    cache->data = cache->at<int64_t>(whole.page_table ? 0 : request, 0, kv_head);
  for (Indices* lengths : {&part.cu_seqlens_k, &part.kv_lens})
    lengths->data += request * lengths->stride;
  part.page_table.data += request * part.page_table.row_stride;
  part.mask.data = part.mask.covered_row<int64_t>(request, head, 0);
  for (HeadValues* values : {&part.sinks, &part.slopes})
    values->data += request * values->request_stride + head * values->head_stride;
  for (HeadValues* scales : {&part.k_scale, &part.v_scale})
    scales->data += kv_head * scales->head_stride;
  return part;
}

const int32_t* Slabs::has_spilled(void* workspace) const {
  return reinterpret_cast<const int32_t*>(reinterpret_cast<uint64_t>(workspace) + offset);
}

SlabTarget Slabs::target(const AttentionProblem& source, void* workspace, int round) const {
  const uint64_t header = reinterpret_cast<uint64_t>(has_spilled(workspace));
  const uint64_t k = (header + kHeaderBytes) / kAlignment * kAlignment;
  return {.k = reinterpret_cast<char*>(k),
          .v = reinterpret_cast<char*>(k + uint64_t(2) * kv_heads * tokens * source.dim()),
          .has_spilled = reinterpret_cast<int32_t*>(header),
          .offsets = reinterpret_cast<int32_t*>(source.has_varying_lengths() ? header + 4 : 0),
          .tokens = tokens,
          .trims = trims,
          .is_first = round == 0,
          .is_direct = has_whole_words(source.k.layout) && has_whole_words(source.v.layout)};
}

AttentionProblem Slabs::over_slab(const AttentionProblem& source, const SlabTarget& target) const {
  AttentionProblem plain = source;
  plain.page_table = plain.kv_lens = plain.cu_seqlens_k = {};
  plain.pages = plain.page_size = 0;
  plain.max_keys =
      fk::min<int64_t>(copied_keys(source, trims, source.max_queries, source.max_keys), tokens);
  plain.likely_keys = fk::min(source.likely_keys, plain.max_keys);
  if (target.offsets) {
    plain.cu_seqlens_k = {reinterpret_cast<const char*>(target.offsets), 0, 4, true, false};
    plain.packed_keys = tokens;
  }
  const auto rows = [&](char* data, int64_t channels) {
    const int64_t row = 2 * channels, head = tokens * row;
    const uint64_t end = reinterpret_cast<uint64_t>(data) + kv_heads * head;
    return Rows{data,
                target.offsets ? 0 : plain.max_keys * row,
                row,
                head,
                {working_type(source), 16, channels, 2, end}};
  };
  plain.k = rows(target.k, source.dim());
  plain.v = rows(target.v, source.value_dim());
  return plain;
}

int64_t Slabs::tasks(const AttentionProblem& source) const {
  const int64_t keys = copied_keys(source, trims, source.likely_queries, source.likely_keys);
  return ceil_div(fk::min<int64_t>(requests * keys, tokens), kSlabTaskKeys) * kv_heads *
         (ceil_div(source.dim(), kSlabTaskChannels) +
          ceil_div(source.value_dim(), kSlabTaskChannels));
}

}  // namespace fatattn
