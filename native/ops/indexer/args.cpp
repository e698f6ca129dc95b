#include "ops/indexer/args.h"

#include "api/fields.h"
#include "api/latent_fields.h"

namespace fatattn {
namespace {

constexpr int64_t kMostRows = 1 << 28;

// An array of q's axes before the heads, and one more.
Rows entries_of(const Tensor& array, const Tensor& q, int64_t count, const char* axes) {
  const int64_t shape[] = {q.size(0), q.rank() == 4 ? q.size(1) : count, count};
  array.expect_shape(shape, q.rank() - 1, axes);
  return {
      array.data(), q.rank() == 4 ? array.stride(0) : 0, array.stride(-2), array.stride(-1), {}};
}

void read_queries(const fatattn_select_keys_args& args, Purpose purpose, IndexerProblem& problem) {
  const Tensor q("q", args.q, purpose), offsets("cu_seqlens_q", args.cu_seqlens_q, purpose);
  if (q.required().type() != Type::kU8)
    q.expect_type(Type::kE4m3, ", with its scale in the weights");
  q.expect_rank(offsets ? 3 : 4, offsets ? "[T, H, 128] when cu_seqlens_q is given"
                                         : "[B, Sq, H, 128], or [T, H, 128] with cu_seqlens_q");
  if (q.size(-1) != kIndexDim) bad_value("q has ", q.size(-1), " channels; it must have 128");
  if (q.size(-2) > kMaxHeads) bad_value("q has ", q.size(-2), " heads; the limit is ", kMaxHeads);
  const int64_t batch = offsets ? sequence_count(offsets) : q.size(0);
  const int64_t rows = q.size(-3) * (offsets ? 1 : batch);
  if (fk::max(fk::max(batch, rows), q.size(-3)) > kMostRows)
    bad_value("q has ", rows, " queries in ", batch, " requests; the limit for each is 2^28");
  problem.q = rows_of(q, q.row_layout(FATATTN_E4M3, "q"));
  problem.cu_seqlens_q = offsets.indices();
  problem.batch = int32_t(batch);
  problem.rows = int32_t(rows);
  problem.max_queries = int32_t(q.size(-3));
  problem.likely_queries =
      int32_t(likely_length("max_seqlen_q", args.max_seqlen_q, !offsets, problem.max_queries));
  problem.heads = int32_t(q.size(-2));

  const Tensor weights("weights", args.weights, purpose), out("out", args.out, purpose);
  problem.weights = entries_of(weights.required().expect_type(Type::kF32), q, problem.heads,
                               "q's shape without its last axis");
  if (args.top < 1 || args.top > kMostIndexedKeys)
    bad_value("top is ", args.top, "; it must be from 1 to 2^24");
  problem.top = int32_t(args.top);
  if (purpose == Purpose::kRun) out.required();
  if (out) {
    problem.out = entries_of(out.expect_type(Type::kI32).expect_writable(), q, problem.top,
                             "q's axes before the heads, and then top");
  }
}

void read_keys(const fatattn_select_keys_args& args, Purpose purpose, IndexerProblem& problem) {
  const LatentPool& pool = problem.pool =
      read_pool({"pool", args.pool, purpose}, FATATTN_FP8_DS_INDEX);
  if (pool.pages * pool.page_size > INT32_MAX || pool.page_size > kMostIndexedKeys) {
    bad_value("pool has ", pool.pages, " pages of ", pool.page_size,
              " slots; an int32 must name each slot, and a page may have 2^24");
  }
  problem.page_size = Divisor(int32_t(fk::max<int64_t>(pool.page_size, 1)));
  const Tensor table("page_table", args.page_table, purpose);
  table.required().expect_rank(2, "[B, max_pages]");
  problem.page_table =
      table.expect_shape({problem.batch, table.size(1)}, "[B, max_pages]").indices();
  const double capacity = double(table.size(1)) * double(pool.page_size);
  if (capacity > kMostIndexedKeys)
    bad_value("page_table has room for ", capacity, " keys in a request; the limit is 2^24");
  problem.max_keys = pool.pages ? int32_t(capacity) : 0;
  const QueryLengths lengths =
      read_lengths(Tensor("kv_lens", args.kv_lens, purpose).required(), problem.batch,
                   problem.max_queries, bool(problem.cu_seqlens_q));
  problem.lengths = lengths.values;
  problem.has_length_per_query = lengths.are_per_query;
}

}  // namespace

IndexerProblem read_indexer(const fatattn_select_keys_args& args, Purpose purpose) {
  IndexerProblem problem{};
  read_queries(args, purpose, problem);
  read_keys(args, purpose, problem);
  return problem;
}

}  // namespace fatattn
