/* fatattn: attention kernels for NVIDIA GPUs. This C99 header is the library's whole interface.
 *
 * Operations
 *   Each has a query and a run, which take the same arguments. The query says which kernel would
 *   run and how much workspace it needs. It reads no array, so its data pointers may be null (they
 *   then count as aligned) and its outputs may be left out.
 *
 * Structs
 *   Zero a struct, set `struct_size` to its sizeof, then fill in what you need. A zero field means
 *   "not given"; where zero is itself a value, a presence bit marks it. Sized structs grow only at
 *   the end: a shorter one is extended with zeros, and a longer one is refused if it sets a byte
 *   that this library does not know. Structs without a size never change.
 *
 * Errors
 *   Every call returns a status, and fatattn_last_error() then says what was wrong. A refused call
 *   launches and writes nothing. The library never throws, aborts, or prints unasked. A run refuses
 *   an output or a workspace that shares bytes with another of its arrays, except where noted.
 *
 * GPUs
 *   A run queues work on the caller's stream and returns. It never allocates, synchronises or reads
 *   device memory from the host (unless `validate` or a call log is on), so it can be captured in a
 *   graph and replayed with other lengths. It leaves the thread's current device as it was.
 *
 * Tuning
 *   FATATTN_TUNING may name a file that `fatattn tune` wrote. It is read once. If it cannot be
 *   used, every call on a GPU fails and says why. It never changes the size of a workspace.
 *
 * Threads
 *   Every function may be called from any thread. Concurrent runs need separate workspaces.
 */
#ifndef FATATTN_FATATTN_H
#define FATATTN_FATATTN_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FATATTN_VERSION "0.1.0"

#if defined(__GNUC__)
#define FATATTN_API __attribute__((visibility("default")))
#else
#define FATATTN_API
#endif

/* ---- Status ---- */

typedef int32_t fatattn_status;
enum {
  FATATTN_OK = 0,
  FATATTN_ERROR_VALUE = 1,     /* a bad pointer, size, shape, stride or option */
  FATATTN_ERROR_TYPE = 2,      /* an array of the wrong element type */
  FATATTN_ERROR_NO_KERNEL = 3, /* valid, but the build, a forced tier or `strict` rules it out */
  FATATTN_ERROR_DRIVER = 4,    /* no driver, one that is too old, or no such GPU */
  FATATTN_ERROR_DEVICE = 5,    /* CUDA reported a failure */
  FATATTN_ERROR_INTERNAL = 6   /* the host ran out of memory or threads */
};

/* Why this thread's latest failing call failed. Valid until its next failing call. */
FATATTN_API const char* fatattn_last_error(void);

/* ---- Arrays ---- */

typedef int32_t fatattn_type;
enum {
  FATATTN_F32 = 1,
  FATATTN_F16 = 2,
  FATATTN_BF16 = 3,
  FATATTN_E4M3 = 4, /* fp8 with no infinities, also called e4m3fn */
  FATATTN_E5M2 = 5,
  /* ggml's blocks of 32 channels. These name a format; the array that holds them is FATATTN_U8. */
  FATATTN_Q8_0 = 6,
  FATATTN_Q5_1 = 7,
  FATATTN_Q5_0 = 8,
  FATATTN_Q4_1 = 9,
  FATATTN_Q4_0 = 10,
  /* Packed fp8 pages of the latent operations, likewise held in FATATTN_U8 [pages, P, bytes]. */
  FATATTN_FP8_DS_MLA = 11,   /* 576 channels in 656 bytes */
  FATATTN_FP8_DS_V4 = 12,    /* 512 channels in 584 bytes */
  FATATTN_FP8_DS_INDEX = 13, /* 128 channels in 132 bytes */
  FATATTN_U8 = 32,
  FATATTN_BOOL = 33, /* one byte; zero is false */
  FATATTN_I32 = 34,
  FATATTN_I64 = 35
};

#define FATATTN_MAX_RANK 6

/* A strided array, slowest axis first. It is "not given" while `type` is zero. Strides are in
 * bytes, may be zero or negative, and like `data` must be multiples of the element size. A row of
 * ggml blocks is contiguous, starts at an even address, and its length in `shape` is in bytes. */
typedef struct fatattn_tensor {
  void* data;
  fatattn_type type;
  int32_t rank;
  int64_t shape[FATATTN_MAX_RANK];
  int64_t strides[FATATTN_MAX_RANK];
} fatattn_tensor;

/* Bytes that `channels` values take in a format, or -1 if it cannot hold that many. */
FATATTN_API int64_t fatattn_row_bytes(fatattn_type format, int64_t channels);

/* ---- Options ---- */

enum {
  FATATTN_TIER_CPU = 1,
  FATATTN_TIER_SIMT = 2,
  FATATTN_TIER_MMA = 3,
  FATATTN_TIER_WGMMA = 4,
  FATATTN_TIER_TCGEN05 = 5
};

/* Values of a switch. */
enum { FATATTN_DEFAULT = 0, FATATTN_OFF = 1, FATATTN_ON = 2 };

/* For tier, as_arch and splits: the library's own choice, whatever the environment says. */
enum { FATATTN_AUTO = -1 };

/* A zero field takes its value from the environment variable of the same name, such as
 * FATATTN_TIER or FATATTN_BATCH_INVARIANT, which is read on every call. */
typedef struct fatattn_options {
  uint64_t struct_size;
  int32_t tier;             /* use only this tier, in attention, mla, select_keys and kda */
  int32_t as_arch;          /* select as for a lesser card: 86 means sm_86 */
  int32_t splits;           /* cut the keys, or kda's tokens, into this many parts; up to 1024 */
  int32_t strict;           /* switch: fail instead of falling back to a slower tier */
  int32_t batch_invariant;  /* switch: a request gives the same bits in any batch */
  int32_t allow_unverified; /* switch: allow kernels that have never run on any GPU */
  int32_t validate;         /* switch: check lengths and indices held on a GPU; synchronises */
  int32_t reserved;         /* must be zero */
} fatattn_options;

/* ---- Calls ---- */

enum {
  FATATTN_DEVICE_CPU = 1,
  FATATTN_DEVICE_CUDA = 2,
  /* For queries only, and needs no driver: a typical card whose architecture is the ordinal. */
  FATATTN_DEVICE_CUDA_MODEL = 3
};

/* Where a call runs. All of its arrays, and the workspace, live on that device. */
typedef struct fatattn_call {
  int32_t device_type;
  int32_t device_ordinal;
  void* stream;    /* a cudaStream_t; null is the legacy default stream */
  void* workspace; /* 16-byte aligned scratch, whose contents do not matter */
  uint64_t workspace_bytes;
  const fatattn_options* options; /* may be null */
} fatattn_call;

/* What a query reports. Set `struct_size`, and the explanation buffer if you want one. */
typedef struct fatattn_plan {
  uint64_t struct_size;
  char* explanation; /* receives the whole decision as text, cut to fit */
  uint64_t explanation_bytes;
  /* Also enough for every call that differs only by a smaller batch or smaller lengths. */
  uint64_t workspace_bytes;
  const char* fallback; /* null, or static text on why a slower tier has to run */
  char kernel[124];     /* a mixed batch takes several kernels, which are joined by '+' */
  int32_t tier;         /* the lowest tier that runs */
} fatattn_plan;

/* ---- Attention ----
 *
 * Query i of a sequence stands at position p = i + Sk - Sq, with that sequence's own lengths. Its
 * score for key j is scale * q.k, then softcap * tanh(score / softcap), minus slope * |p - j|, plus
 * the mask. Head h reads KV head h / (H / Hkv). A row that sees no key gives zeros, and an LSE of
 * -inf or its sink. D and Dv are at most 576.
 *
 * Index arrays are I32 or I64. On a GPU their contents are the caller's contract: lengths are
 * clamped to the capacity and page numbers to the pool, and scores past the mask's size are left as
 * they are. On the CPU they are always checked. */

enum {
  FATATTN_HAS_SCALE = 1,
  FATATTN_HAS_WINDOW_LEFT = 2,
  FATATTN_HAS_WINDOW_RIGHT = 4,
  FATATTN_HAS_K_SCALE = 8,
  FATATTN_HAS_V_SCALE = 16
};

/* Beside those, for attention, mla, kda and short_conv. Packed rows that belong to no sequence get
 * zeros, and an LSE of -inf. Without it they are not written. */
enum { FATATTN_ZERO_PADDING = 64 };

typedef struct fatattn_attention_args {
  uint64_t struct_size;
  fatattn_call call;

  fatattn_tensor q; /* [B, Sq, H, D], or [T, H, D] with cu_seqlens_q; F32, F16 or BF16 */
  /* [B, Sk, Hkv, D]; [T, Hkv, D] with cu_seqlens_k; [pages, page_size, Hkv, D] with page_table */
  fatattn_tensor k;
  fatattn_tensor v;   /* as k, with Dv channels */
  fatattn_tensor out; /* q's type and shape, with Dv channels; must not overlap an input */
  fatattn_tensor lse; /* optional; F32, q's shape without the last axis; natural log */

  fatattn_tensor cu_seqlens_q; /* [B + 1] */
  fatattn_tensor cu_seqlens_k; /* [B + 1] */
  fatattn_tensor kv_lens;      /* [B]: how many keys count */
  fatattn_tensor page_table;   /* [B, max_pages] */

  fatattn_tensor mask;         /* BOOL (true keeps) or additive, broadcast to [B, H, Sq, Sk] */
  fatattn_tensor sinks;        /* [H]: one more logit, with no value */
  fatattn_tensor alibi_slopes; /* [H] or [B, H] */
  fatattn_tensor k_scales;     /* F32, broadcast to [Hkv]: value = stored * scale */
  fatattn_tensor v_scales;

  /* Optional hints of the longest sequence. A longer one is slower, but whole. With page_table and
   * no kv_lens, max_seqlen_k is every sequence's length. */
  int64_t max_seqlen_q;
  int64_t max_seqlen_k;
  int64_t window_left;  /* keep p - left <= j; open without its presence bit */
  int64_t window_right; /* keep j <= p + right; likewise */

  uint32_t present;      /* FATATTN_HAS_* bits, and FATATTN_ZERO_PADDING */
  int32_t causal;        /* 1 keeps j <= p */
  fatattn_type k_format; /* needed when k is U8; otherwise k's own type */
  fatattn_type v_format;
  float scale;   /* D^-0.5 without its presence bit */
  float softcap; /* zero is off */
  float k_scale; /* one scale for every head, in place of k_scales; no scale may be zero */
  float v_scale;
} fatattn_attention_args;

FATATTN_API fatattn_status fatattn_attention_query(const fatattn_attention_args* args,
                                                   fatattn_plan* plan);
FATATTN_API fatattn_status fatattn_attention(const fatattn_attention_args* args);

/* ---- Multi-head latent attention ----
 *
 * Attention in which all heads share one cache, whose first v_dim channels are also the values.
 * Positions, lengths and pages are as above. The last channels of q and of the cache may come as
 * arrays of their own, q_rope and k_rope. There are at most 576 channels in all.
 *
 * A packed cache has contiguous pages of P tokens, at addresses that are multiples of 4. Token t:
 *   FP8_DS_MLA    at 656 t: 512 e4m3; 4 fp32 scales, one for every 128; 64 bf16
 *   FP8_DS_V4     at 576 t: 448 e4m3; 64 bf16. At 576 P + 8 t: 7 scales 2^(byte - 127), one for
 *                 every 64; a spare byte
 *   FP8_DS_INDEX  at 128 t: 128 e4m3. At 128 P + 4 t: an fp32 scale
 *
 * With `indices`, each query sees the slots that its list names, of the cache's first two axes
 * taken as one. Entries outside the cache are skipped, and a repeat counts twice. There is then no
 * page_table or kv_lens, `causal` has no effect, and q may be [T, H, D] without cu_seqlens_q. */

enum { FATATTN_HAS_CACHE_SCALE = 256 };

typedef struct fatattn_mla_args {
  uint64_t struct_size;
  fatattn_call call;

  fatattn_tensor q;      /* [B, Sq, H, D], or [T, H, D] with cu_seqlens_q; F32, F16 or BF16 */
  fatattn_tensor cache;  /* [B, Sk, D], or [pages, page_size, D]; likewise, E4M3 or packed */
  fatattn_tensor q_rope; /* optional; q's type and shape, with its own count of channels */
  fatattn_tensor k_rope; /* the same for the cache, unless that is packed; both or neither */
  fatattn_tensor out;    /* q's type and shape, with v_dim channels; must not overlap an input */
  fatattn_tensor lse;    /* optional; F32, q's shape without the last axis; natural log */

  fatattn_tensor cu_seqlens_q; /* [B + 1] */
  fatattn_tensor kv_lens;      /* [B] */
  fatattn_tensor page_table;   /* [B, max_pages] */

  int64_t max_seqlen_q; /* optional hint of the longest sequence of cu_seqlens_q */
  int64_t v_dim;        /* 512 if not given */

  /* FATATTN_HAS_SCALE, which is required, FATATTN_HAS_CACHE_SCALE and FATATTN_ZERO_PADDING */
  uint32_t present;
  int32_t causal; /* 1 keeps j <= p */
  float scale;
  int32_t reserved; /* must be zero */

  fatattn_tensor indices; /* I32: q's axes before the heads, and then any count of entries */
  /* How many entries count, clamped to the list: [B], or one for each query. Packed, that is
   * [T, 1], or [T] if it differs from [B]. */
  fatattn_tensor index_lens;
  fatattn_tensor extra_cache; /* a second cache, of the same format, with a list of its own */
  fatattn_tensor extra_indices;
  fatattn_tensor extra_index_lens;
  fatattn_tensor sinks;        /* [H]: one more logit, with no value */
  fatattn_tensor cache_scales; /* F32, one value; not for a packed cache: value = stored * scale */
  /* Optional results like lse, without the sink. Rows of no sequence are not written. */
  fatattn_tensor max_scores;
  fatattn_tensor keys_lse;
  fatattn_type cache_format; /* needed when the cache is U8 */
  float cache_scale;         /* in place of cache_scales; not zero */
} fatattn_mla_args;

FATATTN_API fatattn_status fatattn_mla_query(const fatattn_mla_args* args, fatattn_plan* plan);
FATATTN_API fatattn_status fatattn_mla(const fatattn_mla_args* args);

/* Writes token t to slot slots[t] of a cache for mla or select_keys, under the rules of append_kv.
 * A packed format's scale is the least power of two that is at least max(amax / 448, 1e-4) for
 * FP8_DS_MLA, and max(amax, 1e-4) / 448 for the others, where amax is over its own channels. */

typedef struct fatattn_append_latent_args {
  uint64_t struct_size;
  fatattn_call call;
  fatattn_tensor x;            /* [T, D]; F32, F16 or BF16 */
  fatattn_tensor k_rope;       /* optional; [T, R]: the last channels, which x then lacks */
  fatattn_tensor cache;        /* [pages, page_size, D + R], or packed */
  fatattn_tensor slots;        /* [T] */
  fatattn_tensor cache_scales; /* this and the fields below are as for mla */
  uint32_t present;
  fatattn_type cache_format;
  float cache_scale;
  int32_t reserved; /* must be zero */
} fatattn_append_latent_args;

FATATTN_API fatattn_status fatattn_append_latent_query(const fatattn_append_latent_args* args,
                                                       fatattn_plan* plan);
FATATTN_API fatattn_status fatattn_append_latent(const fatattn_append_latent_args* args);

/* ---- Choosing keys for sparse attention ----
 *
 * A query scores key j as key_scale[j] * (the sum over h of weights[h] * max(0, q[h].k[j])). Its
 * result is the slots of its `top` best keys, in rising position, and then -1. Ties go to the lower
 * position, -0 equals 0, and NaN ranks last. Rows of no sequence get -1. A request has at most 2^24
 * keys. Index arrays are as for attention. */

typedef struct fatattn_select_keys_args {
  uint64_t struct_size;
  fatattn_call call;

  fatattn_tensor q; /* [B, Sq, H, 128], or [T, H, 128] with cu_seqlens_q; E4M3, or U8 for it */
  fatattn_tensor weights; /* F32, q's shape without the last axis */
  fatattn_tensor pool;    /* [pages, page_size, 132] in FP8_DS_INDEX */
  fatattn_tensor out;     /* I32: q's axes before the heads, and then top */

  fatattn_tensor cu_seqlens_q; /* [B + 1] */
  /* [B]: query i of Sq sees the first kv_lens - Sq + i + 1 keys. Or one for each query, shaped as
   * index_lens is: it sees that many. */
  fatattn_tensor kv_lens;
  fatattn_tensor page_table; /* [B, max_pages] */

  int64_t max_seqlen_q; /* optional hint of the longest sequence of cu_seqlens_q */
  int64_t top;
} fatattn_select_keys_args;

FATATTN_API fatattn_status fatattn_select_keys_query(const fatattn_select_keys_args* args,
                                                     fatattn_plan* plan);
FATATTN_API fatattn_status fatattn_select_keys(const fatattn_select_keys_args* args);

/* ---- The gated delta rule: Kimi Delta Attention and Gated DeltaNet ----
 *
 * Each value head has a state S [V, K]. For every token, with b = beta or its sigmoid:
 *     S = S diag(exp(a));   S = S + b (v - S k) k^T;   out = scale S q
 * The log-decay a is g itself, or with a_log, -exp(a_log) softplus(g + dt_bias), or with
 * lower_bound as well, lower_bound sigmoid(exp(a_log) (g + dt_bias)). Value head h reads q and k
 * of head h / (Hv / H). K and V are at most 256. The state is fp32 while it runs.
 *
 * Index arrays are I32 or I64. On a GPU their contents are the caller's contract: lengths are
 * clamped to the tokens, and a slot past the pool counts as padding. On the CPU they are checked.
 */

enum { FATATTN_HAS_LOWER_BOUND = 32 }; /* beside FATATTN_HAS_SCALE */

typedef struct fatattn_kda_args {
  uint64_t struct_size;
  fatattn_call call;

  fatattn_tensor q;    /* [B, T, H, K]; F32, F16 or BF16 */
  fatattn_tensor k;    /* q's type and shape */
  fatattn_tensor v;    /* [B, T, Hv, V], of q's type */
  fatattn_tensor g;    /* [B, T, Hv, K], or [B, T, Hv] for one gate per head */
  fatattn_tensor beta; /* [B, T, Hv] */
  fatattn_tensor out;  /* v's type and shape; must not overlap an input */

  fatattn_tensor a_log;   /* [Hv] */
  fatattn_tensor dt_bias; /* g's shape after B and T; needs a_log */

  /* [N, Hv, V, K], F32 or BF16, for N sequences. They may be the same array. */
  fatattn_tensor initial_state; /* optional; zeros without it */
  fatattn_tensor final_state;   /* optional, unless state_indices is given */
  /* [N]: each sequence's slot in the states, which are then pools. Slots in use are distinct. A
   * negative one marks padding, which gives zeros and touches no state.
   * Or [N, T], for steps of up to T <= 1024 draft tokens: sequence n starts from slot
   * [n, accepted[n] - 1], and its state after token t goes to slot [n, t] unless that is negative.
   */
  fatattn_tensor state_indices;
  fatattn_tensor cu_seqlens; /* [N + 1], with B = 1 */

  int64_t max_seqlen; /* optional hint of the longest sequence of cu_seqlens */

  uint32_t present;     /* FATATTN_HAS_SCALE, FATATTN_HAS_LOWER_BOUND, FATATTN_ZERO_PADDING */
  int32_t beta_logits;  /* 1 takes the sigmoid of beta */
  int32_t normalize_qk; /* 1 divides q and k by sqrt(sum(x^2) + 1e-6) */
  float scale;          /* K^-0.5 without its presence bit */
  float lower_bound;    /* at most zero; needs a_log */
  int32_t reserved;     /* must be zero */

  /* [N]: how many of the previous step's tokens stand; clamped to 1..T. Without it, 1. */
  fatattn_tensor accepted;
} fatattn_kda_args;

FATATTN_API fatattn_status fatattn_kda_query(const fatattn_kda_args* args, fatattn_plan* plan);
FATATTN_API fatattn_status fatattn_kda(const fatattn_kda_args* args);

/* ---- The delta rule's neighbours in a layer ----
 *
 * The convolution before it: out[t] = f(bias + sum over i of weight[:, i] x[t - W + 1 + i]). The
 * state holds the inputs before the first token, oldest first, and is updated in place. Sequences,
 * slots and padding are as for kda. All arithmetic is fp32. */

/* Zero means SiLU. */
enum { FATATTN_ACTIVATION_SILU = 1, FATATTN_ACTIVATION_SIGMOID = 2, FATATTN_ACTIVATION_NONE = 3 };

typedef struct fatattn_short_conv_args {
  uint64_t struct_size;
  fatattn_call call;

  fatattn_tensor x;      /* [B, T, C]; F32, F16 or BF16, like the weight, the bias and the state */
  fatattn_tensor weight; /* [C, W], with W from 2 to 4 */
  fatattn_tensor bias;   /* optional; [C] */
  fatattn_tensor out;    /* x's type and shape; must not overlap an input */

  fatattn_tensor state;         /* optional; [N, C, W - 1], or a pool with state_indices */
  fatattn_tensor state_indices; /* [N] */
  fatattn_tensor has_state;     /* BOOL [N]: false starts from zeros */
  /* [N], as for kda. The state then has W + T - 2 columns. A sequence reads W - 1 from column
   * accepted - 1, and stores the last W - 2 of those and then its own inputs. */
  fatattn_tensor accepted;
  fatattn_tensor cu_seqlens; /* [N + 1], with B = 1 */

  uint32_t present; /* FATATTN_ZERO_PADDING */
  int32_t activation;
} fatattn_short_conv_args;

FATATTN_API fatattn_status fatattn_short_conv_query(const fatattn_short_conv_args* args,
                                                    fatattn_plan* plan);
FATATTN_API fatattn_status fatattn_short_conv(const fatattn_short_conv_args* args);

/* The norm after it, along the last axis: out = x / sqrt(mean(x^2) + eps) * weight * f(gate). */

enum { FATATTN_HAS_EPS = 128 };

typedef struct fatattn_gated_norm_args {
  uint64_t struct_size;
  fatattn_call call;

  fatattn_tensor x;      /* [..., D], with up to four axes; F32, F16 or BF16, like the others */
  fatattn_tensor gate;   /* x's shape */
  fatattn_tensor weight; /* [D] */
  fatattn_tensor out;    /* x's type and shape; may be x itself */

  uint32_t present; /* FATATTN_HAS_EPS */
  int32_t activation;
  float eps;        /* 1e-6 without its presence bit */
  int32_t reserved; /* must be zero */
} fatattn_gated_norm_args;

FATATTN_API fatattn_status fatattn_gated_norm_query(const fatattn_gated_norm_args* args,
                                                    fatattn_plan* plan);
FATATTN_API fatattn_status fatattn_gated_norm(const fatattn_gated_norm_args* args);

/* ---- Writing a cache ----
 *
 * Token t goes to slot slots[t] of the caches' first two axes, taken as one. It is divided by the
 * scale, rounded to nearest and saturated. A negative slot is skipped; so is one past the end on a
 * GPU, which on the CPU is an error. Slots in use must be distinct. k and v may be views of slots
 * that are not written, and the caches may be one array if k and v are.
 *
 * Before that, each head of k, and of q in place, may get an RMS norm and then rotary embedding, in
 * fp32. The first R channels turn: (a, b) becomes (a cos - b sin, b cos + a sin). Head sizes are
 * then at most 576. A negative position is not turned; nor is one past the tables on a GPU, which
 * on the CPU is an error. */

typedef struct fatattn_append_kv_args {
  uint64_t struct_size;
  fatattn_call call;
  fatattn_tensor k; /* [T, Hkv, D]; F32, F16 or BF16 */
  fatattn_tensor v;
  fatattn_tensor k_cache; /* [pages, page_size, Hkv, D] or [B, Sk, Hkv, D] */
  fatattn_tensor v_cache;
  fatattn_tensor slots;    /* [T] */
  fatattn_tensor k_scales; /* these and the fields below are as for attention */
  fatattn_tensor v_scales;
  uint32_t present;
  fatattn_type k_format;
  fatattn_type v_format;
  float k_scale;
  float v_scale;
  int32_t reserved; /* must be zero */

  fatattn_tensor q;         /* optional; [T, H, D]; it changes even at a negative slot */
  fatattn_tensor positions; /* [T]; with cos and sin, all or none */
  fatattn_tensor cos;       /* [positions, R / 2] */
  fatattn_tensor sin;
  fatattn_tensor q_norm; /* optional; [D] weights */
  fatattn_tensor k_norm;
  int32_t interleaved; /* 1 pairs channel 2i with 2i + 1; otherwise i goes with i + R / 2 */
  float eps;           /* of the norms; 1e-6 without FATATTN_HAS_EPS */
} fatattn_append_kv_args;

FATATTN_API fatattn_status fatattn_append_kv_query(const fatattn_append_kv_args* args,
                                                   fatattn_plan* plan);
FATATTN_API fatattn_status fatattn_append_kv(const fatattn_append_kv_args* args);

/* ---- Quantizing ----
 *
 * Converts along the last axis; the other axes must agree. Blocks have ggml's exact bytes. */

typedef struct fatattn_quantize_args {
  uint64_t struct_size;
  fatattn_call call;
  fatattn_tensor values; /* F32, F16 or BF16: read by quantize, written by dequantize */
  fatattn_tensor stored; /* written by quantize, read by dequantize */
  fatattn_type format;   /* of `stored`; needed when that is U8 */
  int32_t reserved;      /* must be zero */
} fatattn_quantize_args;

FATATTN_API fatattn_status fatattn_quantize_query(const fatattn_quantize_args* args,
                                                  fatattn_plan* plan);
FATATTN_API fatattn_status fatattn_quantize(const fatattn_quantize_args* args);
FATATTN_API fatattn_status fatattn_dequantize_query(const fatattn_quantize_args* args,
                                                    fatattn_plan* plan);
FATATTN_API fatattn_status fatattn_dequantize(const fatattn_quantize_args* args);

/* ---- Merging ----
 *
 * Joins attention results over disjoint sets of keys. A part whose LSE is -inf is empty, and its
 * values are not read. Give sinks to only one part. */

#define FATATTN_MAX_MERGE_STACKS 32

typedef struct fatattn_merge_args {
  uint64_t struct_size;
  fatattn_call call;
  /* `count` stacks of parts. A stack is [parts, ..., Dv], with up to three axes between, and its
   * LSE is F32 [parts, ...]. A lone part is a stack of one. */
  const fatattn_tensor* outs;
  const fatattn_tensor* lses;
  int64_t count;
  fatattn_tensor out; /* [..., Dv], of the parts' type: F32, F16 or BF16; may be one of them */
  fatattn_tensor lse; /* optional; F32 [...] */
} fatattn_merge_args;

FATATTN_API fatattn_status fatattn_merge_query(const fatattn_merge_args* args, fatattn_plan* plan);
FATATTN_API fatattn_status fatattn_merge(const fatattn_merge_args* args);

/* ---- The library ---- */

/* The version of the loaded library, which may be later than FATATTN_VERSION. */
FATATTN_API const char* fatattn_version(void);

/* Describes the build, the driver and every GPU, as JSON whose keys are only ever added to. It
 * succeeds with no driver. The text is valid until this thread's next call of this function. */
FATATTN_API fatattn_status fatattn_info(const char** json);

/* Receives one warning per cause of a fallback, on the thread whose run met it. Setting a callback,
 * or null for none, starts the count of causes afresh. */
typedef void (*fatattn_log_callback)(const char* message, void* user_data);
FATATTN_API void fatattn_set_log_callback(fatattn_log_callback callback, void* user_data);

/* ---- The call log ----
 *
 * While a log is open, it tallies every thread's runs by operation, shape and kernel. Runs that are
 * being captured in a graph are counted, but not timed. FATATTN_CALL_LOG=1 prints such a log when
 * the process exits, and FATATTN_CALL_LOG=name.json saves it. */

typedef struct fatattn_call_log fatattn_call_log;

FATATTN_API fatattn_status fatattn_call_log_open(fatattn_call_log** log);

/* Waits for the runs so far. Gives a table for people, and JSON whose keys are only ever added to;
 * either pointer may be null. The texts are valid until the log is next read, or closed. */
FATATTN_API fatattn_status fatattn_call_log_read(fatattn_call_log* log, const char** table,
                                                 const char** json);

/* Ends the tally and frees the log, which may be null. */
FATATTN_API void fatattn_call_log_close(fatattn_call_log* log);

#ifdef __cplusplus
}
#endif

#endif /* FATATTN_FATATTN_H */
