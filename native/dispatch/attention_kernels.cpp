#include "dispatch/attention_kernels.h"

#include "core/error.h"

namespace fatattn {
namespace {

// No tuning row may pass these, so that a queried workspace stays large enough.
constexpr int kMostBlocksPerMultiprocessor = 4;
constexpr int kMostDecodeRows = 32;
constexpr int kMostDecodeQueries = 8;

constexpr int kInvariantMinTiles = 16;
constexpr int kCheaplyJoinedParts = 16;
constexpr int kMatchedSharePercent = 85;
constexpr int64_t kDecodeIndexLimit = int64_t{1} << 29;  // the kernel counts keys in 32 bits
constexpr int kReservedSharedBytes = 1024;               // per block, by the driver

// ---- Splitting ----

int64_t most_tiles(const AttentionProblem& problem, int64_t queries) {
  return ceil_div(smaller(problem.max_keys, problem.window_left + queries), kTileKeys);
}

double slot_bytes(const AttentionProblem& problem, int64_t queries) {
  return double(queries) * problem.heads * KeySplit::floats_per_record(problem.value_dim()) * 4;
}

// Depends on the model's shape and on nothing about the batch.
int invariant_parts(const AttentionProblem& problem) {
  const int64_t useful = ceil_div(most_tiles(problem, kMostDecodeQueries), kInvariantMinTiles);
  return int(clamped<int64_t>(useful, 1, clamped(256 / problem.kv_heads, 4, 64)));
}

// Applies `splits` or `batch_invariant`; false if neither is set.
bool split_as_asked(const AttentionProblem& problem, const Target& target, KeySplit& split) {
  const Options& options = target.options;
  if (!options.splits && !options.batch_invariant) return false;
  const bool is_short = split.max_queries <= kMostDecodeQueries;
  split.parts = Divisor(options.splits                       ? options.splits
                        : is_short && problem.fits_32_bits() ? invariant_parts(problem)
                                                             : 1);
  split.min_tiles = Divisor(options.splits ? 1 : kInvariantMinTiles);
  return true;
}

// Cuts every request into as many pieces as fill the GPU and fit the workspace.
void split_into_pieces(const AttentionProblem& problem, const Target& target, int64_t idle_factor,
                       KeySplit& split) {
  const double fitting = double(workspace_bound(problem, target)) /
                         (double(problem.batch) * slot_bytes(problem, split.max_queries));
  const int64_t useful = ceil_div(most_tiles(problem, split.max_queries), split.min_tiles.value());
  const int64_t parts = smaller(smaller(idle_factor, useful), int64_t(fitting));
  split.parts = Divisor(problem.fits_32_bits() ? larger(int(parts), 1) : 1);
}

// ---- Decode ----

bool is_copyable(const RowLayout& layout) {
  return is_block(layout.format) || layout.has_aligned_octets();
}

DecodeTile decode_tile(const RowLayout& layout, int dim) {
  const int bytes = int(row_bytes(layout.format, layout.channels));
  const int padded = int(row_bytes(layout.format, dim));
  if (!is_block(layout.format)) {
    return {bytes, round_up(bytes, 16), larger(padded, 128), true,
            layout.alignment < 16 || bytes % 16 != 0};
  }
  // Room for the bytes before an unaligned row; an odd pitch spreads rows over the banks.
  const int lead = 16 - layout.alignment, chunks = ceil_div(padded + lead, 16);
  const bool is_safe = bytes == padded && layout.ends_aligned && chunks == ceil_div(bytes, 16);
  return {bytes, round_up(bytes + lead, 16), 16 * (chunks | 1), false, !is_safe};
}

// The variant with the smallest head size that fits, and then the fewest rows that hold `rows`.
template <size_t kCount>
int decode_variant(const DecodeVariant (&variants)[kCount], int dim, int64_t rows) {
  int found = 0;
  while (variants[found].dim < dim) ++found;
  while (variants[found].rows < rows && found + 1 < int(kCount) &&
         variants[found + 1].dim == variants[found].dim) {
    ++found;
  }
  return found;
}

// What a block of one decode variant needs in shared memory.
struct DecodeFootprint {
  DecodeVariant variant;
  int index;
  DecodeShape shape{};
  int query_bytes, result_bytes;

  DecodeFootprint(const AttentionProblem& problem, const Target& target, Tier tier, int64_t rows) {
    const int dim = larger(problem.dim(), problem.value_dim());
    const bool is_mma = tier == Tier::kMma;
    index = is_mma ? decode_variant(kDecodeMmaVariants, dim, rows)
                   : decode_variant(kDecodeSimtVariants, dim, rows);
    variant = is_mma ? kDecodeMmaVariants[index] : kDecodeSimtVariants[index];
    shape.k = decode_tile(problem.k.layout, variant.dim);
    shape.v = decode_tile(problem.v.layout, variant.dim);
    shape.pads_keys = is_mma && problem.dim() < variant.dim;
    shape.stage_bytes = kTileKeys * (shape.k.pitch + shape.v.pitch) + sizeof(StageHeader);
    const Image* image = target.image(is_mma ? Group::decode_mma : Group::decode_simt);
    const int live_rows = int(smaller<int64_t>(rows, variant.rows));
    result_bytes = round_up(live_rows * KeySplit::floats_per_record(variant.dim) * 4, 128);
    shape.warp_bytes =
        larger(decode_stages(image ? image->sm : target.sm) * shape.stage_bytes, result_bytes);
    const Type q_type = problem.q.layout.format;
    const bool is_finer =
        problem.k.layout.format == Type::kBf16 ? q_type != Type::kBf16 : q_type == Type::kF32;
    shape.query_terms = is_mma && is_finer ? 2 : 1;
    query_bytes = shape.query_terms * variant.rows *
                  (is_mma ? mma_query_pitch(variant.dim) : simt_query_pitch(variant.dim));
  }

  // Without the stash.
  int block_bytes(int warps) const {
    return warps * shape.warp_bytes + query_bytes + variant.rows * int(sizeof(DecodeRow)) +
           kDecodeBlockBytes;
  }

  static int budget(const Target& target, int blocks) {
    const int reserved = target.sm >= 80 ? kReservedSharedBytes : 0;
    return smaller(target.shared_bytes_per_block,
                   target.shared_bytes_per_multiprocessor / blocks - reserved);
  }

  // The next call's blocks start wherever there is room. Room for only some of them would leave
  // multiprocessors unevenly loaded, so this asks for enough memory that all or none fit.
  int evenly_resident(int bytes, Occupancy occupancy, const Target& target) const {
    const int blocks = occupancy.blocks;
    const bool twice_fits = bytes <= budget(target, 2 * blocks) &&
                            2 * blocks * occupancy.warps * kWarpSize <= variant.max_threads;
    return larger(bytes, smaller(budget(target, (twice_fits ? 2 * blocks : blocks) + 1) + 128,
                                 budget(target, blocks)));
  }

  // Gives up warps, and then resident blocks.
  Occupancy fit(Occupancy wish, const Target& target) const {
    for (;; --wish.blocks) {
      const int fitting = (budget(target, wish.blocks) - block_bytes(0)) / shape.warp_bytes;
      const int warps =
          smaller(smaller(wish.warps, fitting), variant.max_threads / kWarpSize / wish.blocks);
      if (warps >= smaller(wish.warps, 2) || wish.blocks == 1)
        return {wish.blocks, larger(warps, 1)};
    }
  }
};

const char* decode_refusal(const AttentionProblem& problem, const Target& target, const Pass& pass,
                           Tier tier) {
  if (pass.split.max_queries > target.tuning.decode_max_queries) {
    return problem.cu_seqlens_q
               ? "it takes at most 8 query tokens per sequence; if none has more, say so with "
                 "max_seqlen_q"
               : "it takes at most 8 query tokens per sequence";
  }
  if (problem.dim() % kOctet || problem.value_dim() % kOctet) {
    return "it needs head sizes that are multiples of 8";
  }
  if (larger(problem.dim(), problem.value_dim()) > 256) return "it takes head sizes up to 256";
  if (!is_copyable(problem.k.layout) || !is_copyable(problem.v.layout)) {
    return "it needs k and v rows that are contiguous and 16-byte aligned (8-byte for fp8)";
  }
  const double blocks = double(problem.batch) * problem.heads * kMostDecodeQueries *
                        larger(target.options.splits, 64);
  if (!problem.fits_32_bits() || blocks >= 0x1p33) {
    return "the call is too large for its 32-bit counters";
  }
  const DecodeFootprint largest(problem, target, tier, problem.group * kMostDecodeQueries);
  if (largest.block_bytes(1) > target.shared_bytes_per_block) {
    return "its tile does not fit this GPU's shared memory";
  }
  return nullptr;
}

// The shares that fill `most` resident places. Where it idles few of them, the count is matched to
// the batch, so that equal requests are cut alike or not at all.
int share_count(int64_t batch, int most) {
  const int64_t matched = batch <= most ? most / batch * batch : batch / ceil_div(batch, most);
  const bool divides = batch <= most || batch % ceil_div(batch, most) == 0;
  return divides && matched * 100 >= most * kMatchedSharePercent ? int(matched) : most;
}

void configure_decode(const AttentionProblem& problem, const Target& target, Pass& pass) {
  const Tier tier = pass.candidate->tier;
  const Tuning& tuning = target.tuning;
  KeySplit& split = pass.split;
  const int64_t rows = problem.group * split.max_queries;
  DecodeFootprint footprint(problem, target, tier, rows);
  DecodeShape& shape = footprint.shape;
  const int row_blocks = int(ceil_div(rows, footprint.variant.rows));
  const int blocks_per_part = problem.kv_heads * row_blocks;
  const int tile_bytes = kTileKeys * (shape.k.row_bytes + shape.v.row_bytes);
  const int64_t tiles = most_tiles(problem, split.max_queries);

  const bool is_packed =
      is_block(problem.k.layout.format) || is_block(problem.v.layout.format) || tier == Tier::kSimt;
  const StreamTuning& stream = is_packed ? tuning.packed : tuning.plain;
  const int multiprocessors = target.device.multiprocessors;
  const double kilobytes_each =
      double(problem.batch) * double(tiles) * blocks_per_part * tile_bytes / 1024 / multiprocessors;
  Occupancy occupancy = problem.batch * blocks_per_part > multiprocessors ? stream.many_requests
                        : kilobytes_each > stream.short_kilobytes         ? stream.few_requests
                                                                          : stream.short_call;
  if (target.options.batch_invariant) {
    // The warp count orders the sums, so it must suit the most rows that any batch could bring.
    occupancy = DecodeFootprint(problem, target, tier, problem.group * kMostDecodeQueries)
                    .fit(stream.many_requests, target);
  }
  occupancy = footprint.fit(occupancy, target);

  const int resident = occupancy.blocks * multiprocessors;
  const bool is_free = !split_as_asked(problem, target, split);
  if (is_free) {
    const int most = larger(resident / blocks_per_part, 1),
              shares = share_count(problem.batch, most);
    split.min_tiles = Divisor(ceil_div(stream.min_part_kilobytes << 10, tile_bytes));
    split.segment_cost = ceil_div(stream.segment_kilobytes << 10, tile_bytes);
    split.fair_parts = Divisor(int(larger<int64_t>(shares / problem.batch, 1)));
    const int64_t cost = problem.batch * split.cost(int32_t(tiles));
    // Pieces are quicker to find, and balance as well when no request can be longer than another.
    const bool is_even =
        problem.batch == 1 || (!problem.has_varying_lengths() && shares % problem.batch == 0);
    split.by_shares = cost < kDecodeIndexLimit && !is_even;
    if (split.by_shares) {
      split.parts = Divisor(int(
          smaller<int64_t>(shares, ceil_div(cost, split.min_tiles.value() + split.segment_cost))));
    } else {
      const int64_t worth_joining = larger<int64_t>(
          kCheaplyJoinedParts, tiles * tile_bytes / (stream.many_parts_kilobytes << 10));
      split_into_pieces(problem, target, smaller(most / problem.batch, worth_joining), split);
    }
  }
  const int64_t blocks =
      (split.by_shares ? 1 : problem.batch) * split.parts.value() * blocks_per_part;
  split.is_one_wave = blocks <= resident;

  const int64_t part_tiles =
      larger<int64_t>(ceil_div(tiles, split.parts.value()), split.min_tiles.value());
  if (is_free && !split.by_shares) {
    // With a warp for every tile, one stage is enough. Further warps still speed up the join.
    DecodeFootprint single = footprint;
    single.shape.warp_bytes = larger(shape.stage_bytes, footprint.result_bytes);
    const int most = single.fit({occupancy.blocks, stream.one_round_warps}, target).warps;
    if (part_tiles <= most) {
      const int64_t joining =
          smaller<int64_t>(rows, footprint.variant.rows) * footprint.variant.dim / 128;
      occupancy.warps = int(clamped<int64_t>(joining, part_tiles, most));
      footprint = single;
    }
  }

  shape.group = Divisor(problem.group);
  // An unpaged cache is one endless page.
  shape.page_size = Divisor(
      int32_t(problem.page_table ? larger<int64_t>(problem.page_size, 1) : 2 * kDecodeIndexLimit));
  shape.has_head_arrays =
      problem.sinks.is_array() || problem.slopes.is_array() || problem.v_scale.is_array();
  shape.row_blocks = Divisor(row_blocks);
  shape.blocks_per_part = Divisor(blocks_per_part);
  shape.queries_offset = occupancy.warps * shape.warp_bytes;
  shape.rows_offset = shape.queries_offset + footprint.query_bytes;
  shape.prefetch_tiles = ceil_div(stream.prefetch_kilobytes << 10, tile_bytes * occupancy.warps);
  const int threads = occupancy.warps * kWarpSize, bytes = footprint.block_bytes(occupancy.warps);
  const int64_t stashed_bytes = bytes + problem.batch * int64_t(sizeof(SplitRequest));
  shape.stashes_requests = problem.has_varying_lengths() && problem.batch <= 4 * threads &&
                           stashed_bytes <= footprint.budget(target, occupancy.blocks);
  pass.shape = shape;
  pass.launch = {pass.candidate->group, footprint.index, blocks, threads,
                 footprint.evenly_resident(shape.stashes_requests ? int(stashed_bytes) : bytes,
                                           occupancy, target)};
}

const char* decode_mma_refusal(const AttentionProblem& problem, const Target& target,
                               const Pass& pass) {
  if (has_f32_cache(problem)) return "an fp32 cache is computed in fp32";
  return decode_refusal(problem, target, pass, Tier::kMma);
}

const char* decode_simt_refusal(const AttentionProblem& problem, const Target& target,
                                const Pass& pass) {
  return decode_refusal(problem, target, pass, Tier::kSimt);
}

template <const auto& kVariants>
std::string decode_name(int variant) {
  return concat("d", kVariants[variant].dim, "_r", kVariants[variant].rows);
}

// ---- SIMT prefill ----

const char* no_refusal(const AttentionProblem&, const Target&, const Pass&) { return nullptr; }

void configure_prefill_simt(const AttentionProblem& problem, const Target& target, Pass& pass) {
  KeySplit& split = pass.split;
  const int variant = problem.value_dim() <= kPrefillValueDims[0]   ? 0
                      : problem.value_dim() <= kPrefillValueDims[1] ? 1
                                                                    : 2;
  PrefillShape shape{};
  shape.value_blocks = ceil_div(problem.value_dim(), kPrefillValueDims[variant]);
  shape.row_blocks_per_request = ceil_div(split.max_queries * problem.group, kPrefillRows);
  shape.row_blocks = problem.batch * shape.row_blocks_per_request;
  const int64_t packed = problem.packed_queries * problem.group / kPrefillRows + problem.batch;
  if (problem.cu_seqlens_q && packed < shape.row_blocks) {
    shape.row_blocks = packed;
    shape.row_blocks_per_request = 0;
  }
  const int64_t blocks = shape.row_blocks * problem.kv_heads * shape.value_blocks;
  if (!split_as_asked(problem, target, split)) {
    split.min_tiles = Divisor(8);
    split_into_pieces(problem, target, 2 * target.device.multiprocessors / blocks, split);
  }
  split.is_one_wave = blocks * split.parts.value() <= target.device.multiprocessors;
  pass.shape = shape;
  pass.launch = {Group::prefill_simt, variant, blocks * split.parts.value(), kPrefillThreads, 0};
}

std::string prefill_simt_name(int variant) { return concat("v", kPrefillValueDims[variant]); }

}  // namespace

const Candidate kAttentionCandidates[] = {
    {Group::decode_mma, Tier::kMma, decode_mma_refusal, configure_decode,
     decode_name<kDecodeMmaVariants>},
    {Group::decode_simt, Tier::kSimt, decode_simt_refusal, configure_decode,
     decode_name<kDecodeSimtVariants>},
    {Group::prefill_simt, Tier::kSimt, no_refusal, configure_prefill_simt, prefill_simt_name},
};

uint64_t workspace_bound(const AttentionProblem& problem, const Target& target) {
  const Options& options = target.options;
  const int64_t short_queries = smaller<int64_t>(problem.max_queries, kMostDecodeQueries);
  double bytes;
  if (options.splits || options.batch_invariant) {
    const int parts = options.splits ? options.splits : invariant_parts(problem);
    const int64_t queries = options.splits ? problem.max_queries : short_queries;
    bytes = parts == 1 ? 0 : double(problem.batch) * parts * slot_bytes(problem, queries);
  } else {
    // Two slots for each resident block's rows.
    bytes = 2.0 * kMostBlocksPerMultiprocessor * target.device.multiprocessors *
            double(smaller<int64_t>(problem.group * short_queries, kMostDecodeRows)) *
            KeySplit::floats_per_record(problem.value_dim()) * 4;
  }
  // Past this, slots and records could no longer be counted in 32 bits.
  if (bytes > 0x1p36 || (options.splits > 1 && !problem.fits_32_bits())) {
    bad_value("this call is too large to split as asked: it would need ", bytes,
              " bytes of workspace");
  }
  return uint64_t(bytes);
}

}  // namespace fatattn
