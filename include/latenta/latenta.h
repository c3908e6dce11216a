// Written by tools/fields.py from the C++ headers. Do not edit it.
//
// latenta's C API, in C99. Its hand-written parts are edited in src/api/latenta.h.in.
//
// Initialise each struct with its `_init` function, and then set members:
//
//   latenta_topk_indices_args args;
//   latenta_topk_indices_args_init(&args, LATENTA_ABI);
//   args.scores = latenta_dense(scores, LATENTA_DTYPE_FLOAT32, 2, shape);
//   ...
//   if (latenta_topk_indices(&args, &context) != LATENTA_OK) puts(latenta_last_error());
//
// That function sets the defaults, in nested structs too, and the private member `stamp`. A call
// refuses a struct that has no stamp, or the stamp of another version of this header. Optional
// members are absent until they are set. A list is empty until its `items` and `count` are set.
//
// A call keeps no pointer after it returns. Calls from many threads are safe if each has its own
// workspace. `X_workspace_size` gives the bytes of scratch memory that `X` needs.
#ifndef LATENTA_LATENTA_H
#define LATENTA_LATENTA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// NOLINTBEGIN(modernize-use-using, performance-enum-size, readability-identifier-naming)

/// A checksum of this header's declarations. Pass it to each `_init` function.
#define LATENTA_ABI 0x43BB3CFCU

/// The value of an optional int64_t or float that is absent.
#define LATENTA_NONE (-0x7FFFFFFFFFFFFFFFLL - 1)

/// Whether a function succeeded. Bad arguments are found before any tensor is written.
typedef int32_t latenta_status;
enum {
  LATENTA_OK = 0,
  /// An argument has a bad value or shape, is null, or was not initialised.
  LATENTA_ERROR_VALUE = 1,
  /// A tensor has a dtype that the operator does not take.
  LATENTA_ERROR_TYPE = 2,
  /// CUDA failed, or the library was built without it.
  LATENTA_ERROR_DEVICE = 3,
  /// A kernel disagreed with the portable kernels at its first use.
  LATENTA_ERROR_WRONG_KERNEL = 4,
  /// The library could not allocate memory on the host.
  LATENTA_ERROR_MEMORY = 5,
  /// The program was compiled against another version of this header.
  LATENTA_ERROR_VERSION = 6,
  /// Anything else went wrong, such as a callback that threw an exception.
  LATENTA_ERROR_OTHER = 7,
};

/// Describes this thread's last failure, and names the argument. The text is empty if there has
/// been none, and is valid until the thread's next failure.
const char* latenta_last_error(void);

#define LATENTA_MAX_RANK (6)

/// Values are LATENTA_DTYPE_FLOAT32, LATENTA_DTYPE_BFLOAT16 or LATENTA_DTYPE_FLOAT16; quantised
/// ones LATENTA_DTYPE_FLOAT8_E4M3 or LATENTA_DTYPE_INT8; indices LATENTA_DTYPE_INT32 or
/// LATENTA_DTYPE_INT64. The other types exist so that an error can name what came.
typedef int32_t latenta_dtype;
enum {
  LATENTA_DTYPE_FLOAT32 = 0,
  LATENTA_DTYPE_BFLOAT16 = 1,
  LATENTA_DTYPE_FLOAT16 = 2,
  LATENTA_DTYPE_INT32 = 3,
  LATENTA_DTYPE_INT64 = 4,
  LATENTA_DTYPE_FLOAT64 = 5,
  LATENTA_DTYPE_INT16 = 6,
  LATENTA_DTYPE_INT8 = 7,
  LATENTA_DTYPE_UINT8 = 8,
  LATENTA_DTYPE_BOOL = 9,
  LATENTA_DTYPE_OTHER = 10,
  /// Without infinities: PyTorch's float8_e4m3fn
  LATENTA_DTYPE_FLOAT8_E4M3 = 11,
  /// Only in a latenta_row_part: byte b is 2^(b - 127), and 255 is NaN
  LATENTA_DTYPE_FLOAT8_E8M0 = 12,
  /// Only in a latenta_row_part: two to a byte, the even channel in the low bits
  LATENTA_DTYPE_FLOAT4_E2M1 = 13,
  /// Only in bmm_transpose_fp8: AMD's float8_e4m3fnuz
  LATENTA_DTYPE_FLOAT8_E4M3_FNUZ = 14,
  /// Only in a latenta_row_part: a nibble minus 8; a group's first half is in the low bits
  LATENTA_DTYPE_INT4 = 15,
};

/// The library's kernels run on the first two. It can check calls on the others.
typedef int32_t latenta_device;
enum {
  LATENTA_DEVICE_CPU = 0,
  LATENTA_DEVICE_CUDA = 1,
  LATENTA_DEVICE_OTHER = 2,
  LATENTA_DEVICE_ROCM = 3,
};

/// A strided view of memory that the caller owns. Make one with `latenta_dense` or
/// `latenta_strided`; its members may then be changed. A tensor of all zero bytes is absent.
typedef struct latenta_tensor {
  uint32_t stamp;
  latenta_dtype dtype;
  void* data;
  int32_t rank;
  int64_t shape[LATENTA_MAX_RANK];
  /// They count elements, not bytes.
  int64_t strides[LATENTA_MAX_RANK];
  /// Default: LATENTA_DEVICE_CPU.
  latenta_device device;
  /// The number of the GPU.
  int32_t device_index;
} latenta_tensor;

/// Returns a row-major view. Operators write only through the members documented as results. A bad
/// dtype, rank or shape is reported by the call that is given the tensor.
latenta_tensor latenta_dense(const void* data, latenta_dtype dtype, int32_t rank,
                             const int64_t* shape);

/// Returns a view with the given strides. If they are null, it is row-major.
latenta_tensor latenta_strided(const void* data, latenta_dtype dtype, int32_t rank,
                               const int64_t* shape, const int64_t* strides);

/// Where GPU kernels report an index that is out of range. It must outlive the calls and graphs
/// that were given it.
typedef struct latenta_error_flag latenta_error_flag;

/// Starts CUDA on that device. It may be called while a graph is being captured.
latenta_status latenta_error_flag_create(int32_t device_index, latenta_error_flag** flag);

/// If a kernel has set the flag, clears it and fails. It does not wait for kernels, so synchronise
/// their stream first.
latenta_status latenta_error_flag_check(latenta_error_flag* flag);

/// Does nothing if `flag` is null.
void latenta_error_flag_destroy(latenta_error_flag* flag);

/// One piece of a call's work on the CPU.
typedef void (*latenta_task)(void* task_data, int32_t index);

/// What a call may use besides its arguments. Each callback is given its own `_user` member.
typedef struct latenta_context {
  uint32_t stamp;

  /// Scratch memory on the tensors' device, of any alignment and with any contents.
  void* workspace;
  size_t workspace_bytes;

  /// If set, it replaces `workspace`. A call asks it at most once, after all checks. The memory
  /// must live until the call returns; on a GPU, until its stream has run the call.
  void* (*allocate)(void* user, size_t bytes);
  void* allocate_user;

  /// How many CPU threads share the work. 0 takes OpenMP's current number, or 1 in a build without
  /// OpenMP. The workspace grows with it, and results do not depend on it.
  int32_t threads;

  /// If set, it runs the CPU's tasks in the place of OpenMP. It calls `task(task_data, i)` once for
  /// each i in [0, count), on any threads and in any order, and returns when all of those calls
  /// have. No task waits for another. It needs `threads`, and `count` is never more than that.
  void (*executor)(void* user, int32_t count, latenta_task task, void* task_data);
  void* executor_user;

  /// The cudaStream_t of a call on a GPU. Null is the default stream.
  void* stream;

  /// If set, GPU kernels report bad index values there.
  latenta_error_flag* error_flag;

  /// The caller's cuBLAS, for the products that it does faster. latenta links none of its own.
  struct {
    /// A cublasHandle_t that is set to `stream`, with scalars on the host. Optional.
    void* handle;
    /// The library that made the handle, from dlopen. It is null if the program links cuBLAS.
    void* library;
    /// Device memory at a multiple of 256, which the handle is given for each product. Optional.
    void* workspace;
    size_t workspace_bytes;
  } cublas;

  /// Makes a call check its arguments and run nothing.
  bool check_only;

  /// If set, it is told the name of each kernel that has run, or on a GPU been queued.
  void (*on_launch)(void* user, const char* kernel);
  void* on_launch_user;
} latenta_context;
latenta_status latenta_context_init(latenta_context* target, uint32_t abi);

/// Which two of the R rope channels turn together, by the angle of frequency i.
typedef int32_t latenta_pairing;
enum {
  /// i and i + R/2
  LATENTA_PAIRING_HALVES = 0,
  /// 2i and 2i + 1
  LATENTA_PAIRING_ADJACENT = 1,
  /// Read from 2i and 2i + 1, stored at i and i + R/2
  LATENTA_PAIRING_ADJACENT_TO_HALVES = 2,
  /// No rotation
  LATENTA_PAIRING_NONE = 3,
};

#define LATENTA_MOST_IN_ROW (4)

/// Says where a page stores a run of each row's bytes. A page is a series of planes, and a plane
/// has `pitch` bytes of every row, one row after the other. So row r's run starts at byte
///
///   plane * page_size + r * pitch + offset.
///
/// Codes that reach past the pitch go on in the planes that follow, as in Ascend's NZ layout. Pages
/// must be dense, unless every run is in plane 0 and has the bytes of a whole row as its pitch.
/// Rows may then have any stride.
typedef struct latenta_byte_place {
  uint32_t stamp;
  /// The bytes that a row has in earlier planes
  int64_t plane;
  int64_t pitch;
  int64_t offset;
} latenta_byte_place;
latenta_status latenta_byte_place_init(latenta_byte_place* target, uint32_t abi);

/// Consecutive channels of a cache's rows that are stored alike: value = code * scale[group].
///
/// Writes choose a scale from m = max|group| / the largest code: m itself in LATENTA_DTYPE_FLOAT32;
/// the power of two at or above max(m, 1e-4) in LATENTA_DTYPE_FLOAT8_E8M0; the nearest to m from
/// 2^-9 on in LATENTA_DTYPE_FLOAT8_E4M3.
///
/// LATENTA_DTYPE_FLOAT16 scales are for ggml's blocks, which are groups of 32 codes in
/// LATENTA_DTYPE_INT8 or LATENTA_DTYPE_INT4. Writes give ggml's bytes. Its q8_0 is
///
///   {width, LATENTA_DTYPE_INT8, {0, row_bytes, 2}, width / 32, LATENTA_DTYPE_FLOAT16, {0,
///   row_bytes, 0}, 1, false, 34},
///
/// and q4_0 is the same with LATENTA_DTYPE_INT4 and 18.
typedef struct latenta_row_part {
  uint32_t stamp;
  int64_t width;
  /// A value dtype, LATENTA_DTYPE_FLOAT8_E4M3, LATENTA_DTYPE_INT8, LATENTA_DTYPE_INT4 or
  /// LATENTA_DTYPE_FLOAT4_E2M1. Default: LATENTA_DTYPE_BFLOAT16.
  latenta_dtype storage;
  latenta_byte_place codes;
  /// Scales of a row, which split `width` evenly. Values have none, and 4-bit codes need some.
  int64_t groups;
  /// Default: LATENTA_DTYPE_FLOAT32.
  latenta_dtype scale;
  latenta_byte_place scales;
  /// With n, a row's scales are stored in the order 0, n, 2n, ..., 1, n + 1, ... Default: 1.
  int64_t scale_interleave;
  /// Otherwise the channels are the latent's
  bool is_rope;
  /// Only with LATENTA_DTYPE_FLOAT16 scales: the bytes from one group's codes, and from its scale,
  /// to the next group's. With 0, the codes are dense, and so are the scales.
  int64_t group_pitch;
} latenta_row_part;
latenta_status latenta_row_part_init(latenta_row_part* target, uint32_t abi);

typedef struct latenta_bmm_transpose_args {
  uint32_t stamp;
  /// [T, H, K]
  latenta_tensor a;
  /// [H, K, N], dense along K or along N. It has a's dtype, or any value dtype if a is float32.
  latenta_tensor b;
  /// [H, N], any value dtype. Optional.
  latenta_tensor bias;
  /// Result [T, H, N], any value dtype
  latenta_tensor out;
  /// `b` has the shape and strides of a dense [H, N, K], transposed, but holds what `pack_weight`
  /// makes of that as [H * N, K]. N is a multiple of LATENTA_PACKED_COLUMNS. Only on the CPU.
  bool packed;
} latenta_bmm_transpose_args;
latenta_status latenta_bmm_transpose_args_init(latenta_bmm_transpose_args* target, uint32_t abi);

/// out[t,h,n] = sum_k a[t,h,k] * b[h,k,n] + bias[h,n], summed in float32.
latenta_status latenta_bmm_transpose(const latenta_bmm_transpose_args* args,
                                     const latenta_context* context);
latenta_status latenta_bmm_transpose_workspace_size(const latenta_bmm_transpose_args* args,
                                                    const latenta_context* context, size_t* bytes);

typedef struct latenta_bmm_transpose_fp8_args {
  uint32_t stamp;
  /// [T, H, K]
  latenta_tensor a;
  /// [H, K, N]: LATENTA_DTYPE_FLOAT8_E4M3, LATENTA_DTYPE_FLOAT8_E4M3_FNUZ or LATENTA_DTYPE_INT8;
  /// dense along K or along N
  latenta_tensor b;
  /// [1] or [H], float32
  latenta_tensor b_scale;
  /// Default: 128.
  int64_t group_size;
  /// Result [T, H, N], any value dtype
  latenta_tensor out;
  /// [H, N], any value dtype. Optional.
  latenta_tensor bias;
  /// As AITER's kernel does: rounds to the bias's dtype, both before and after adding it.
  bool round_to_bias;
  /// `a` is not rounded, so out = b_scale * (a . b) + bias, whatever `group_size` is.
  bool weight_only;
} latenta_bmm_transpose_fp8_args;
latenta_status latenta_bmm_transpose_fp8_args_init(latenta_bmm_transpose_fp8_args* target,
                                                   uint32_t abi);

/// out = b_scale * sum_g s_g * (code(a_g / s_g) . b_g) + bias, over the groups along K of each row
/// of `a`; the last may be short. `code` rounds to b's dtype, and s_g is max(max|a_g|, 1e-10) over
/// that dtype's largest value: 448, 240 or 127. Needs no fp8 arithmetic.
latenta_status latenta_bmm_transpose_fp8(const latenta_bmm_transpose_fp8_args* args,
                                         const latenta_context* context);
latenta_status latenta_bmm_transpose_fp8_workspace_size(const latenta_bmm_transpose_fp8_args* args,
                                                        const latenta_context* context,
                                                        size_t* bytes);

/// One token of a quantised cache, as bytes: its latent, float32 scales from a multiple of 4 bytes
/// on, and rope from a multiple of 16, padded to another. The default is FlashMLA's 656 bytes.
typedef struct latenta_entry_layout {
  uint32_t stamp;
  /// Default: LATENTA_DTYPE_FLOAT8_E4M3.
  latenta_dtype latent;
  /// Default: 512.
  int64_t latent_dim;
  /// Default: 4.
  int64_t groups;
  /// Default: LATENTA_DTYPE_BFLOAT16.
  latenta_dtype rope;
  /// Default: 64.
  int64_t rope_dim;
  /// As in vLLM's cache of indexer keys: a page holds all of its latents, then all of its scales,
  /// with no rope and no padding.
  bool planar;
} latenta_entry_layout;
latenta_status latenta_entry_layout_init(latenta_entry_layout* target, uint32_t abi);

/// A paged cache: views of one buffer or of several. Slot s is row s % page_size of page s /
/// page_size. "The cache's dtype" is that of `rope`. Every operator takes every format.
typedef struct latenta_latent_cache {
  uint32_t stamp;
  /// [pages, page_size, C]; the cache's dtype, LATENTA_DTYPE_FLOAT8_E4M3 or LATENTA_DTYPE_INT8
  latenta_tensor latent;
  /// [pages, page_size, R]; R may be 0
  latenta_tensor rope;
  /// [pages, page_size, groups], float32, for an 8-bit latent: value = stored * scale[group].
  /// Groups split C evenly. Writes set it to max|group| / 448 or / 127. Optional.
  latenta_tensor scale;
  /// Writes read `scale` instead, and saturate. Strides of 0 then spread it over the cache.
  bool static_scale;
  /// Any other byte format. With parts, `latent` is LATENTA_DTYPE_UINT8 [pages, page_size, bytes]
  /// with dense pages, and C and R are the sums of the parts' widths. Rope parts are stored in the
  /// bytes of `rope`; if its rows are empty, in `latent`'s.
  struct {
    latenta_row_part items[LATENTA_MOST_IN_ROW];
    int64_t count;
  } parts;
  /// Ascend's NZ layout. `latent` and `rope` have dense pages, within which rows are cut into
  /// strips of 32 bytes: all rows' first strips come first.
  bool nz;
} latenta_latent_cache;
latenta_status latenta_latent_cache_init(latenta_latent_cache* target, uint32_t abi);

typedef struct latenta_write_cache_args {
  uint32_t stamp;
  /// [T, C], in the cache's dtype or float32
  latenta_tensor latent;
  /// [T, R]
  latenta_tensor rope;
  /// Result
  latenta_latent_cache cache;
  /// [T]; negative: not written
  latenta_tensor slots;
} latenta_write_cache_args;
latenta_status latenta_write_cache_args_init(latenta_write_cache_args* target, uint32_t abi);

/// cache[slots[t]] = (latent[t], rope[t]). Needs no workspace. Fails for a slot past the end. Of
/// tokens that share a slot the last wins on the CPU; on a GPU the slot may get a mixture.
latenta_status latenta_write_cache(const latenta_write_cache_args* args,
                                   const latenta_context* context);

typedef struct latenta_read_cache_args {
  uint32_t stamp;
  latenta_latent_cache cache;
  /// [T]; a negative slot reads as zeros
  latenta_tensor slots;
  /// Result [T, C], in the cache's dtype or float32
  latenta_tensor latent;
  /// Result [T, R]
  latenta_tensor rope;
} latenta_read_cache_args;
latenta_status latenta_read_cache_args_init(latenta_read_cache_args* target, uint32_t abi);

/// (latent[t], rope[t]) = cache[slots[t]], dequantised. Needs no workspace. Fails for a slot past
/// the end.
latenta_status latenta_read_cache(const latenta_read_cache_args* args,
                                  const latenta_context* context);

typedef struct latenta_slots_of_args {
  uint32_t stamp;
  /// [T]; a negative position gives slot -1
  latenta_tensor positions;
  /// [B, pages per sequence]
  latenta_tensor block_table;
  int64_t page_size;
  /// [B + 1]; without it, token t is in sequence t. Optional.
  latenta_tensor cu_seqlens;
  /// Result [T], int64
  latenta_tensor out;
} latenta_slots_of_args;
latenta_status latenta_slots_of_args_init(latenta_slots_of_args* target, uint32_t abi);

/// out[t] = block_table[b, p / page_size] * page_size + p % page_size, for position p of sequence
/// b. Needs no workspace. Fails for a position that has no page.
latenta_status latenta_slots_of(const latenta_slots_of_args* args, const latenta_context* context);

typedef struct latenta_merge_states_args {
  uint32_t stamp;
  /// One or more [T, H, D], each of any value dtype
  struct {
    const latenta_tensor* items;
    int64_t count;
  } outs;
  /// As many [T, H], float32
  struct {
    const latenta_tensor* items;
    int64_t count;
  } lses;
  /// Result [T, H, D]; may be one of `outs`
  latenta_tensor out;
  /// Result [T, H], float32; may be one of `lses`
  latenta_tensor lse;
  /// [H], float32; as in latenta_attention_args. Optional.
  latenta_tensor sink;
} latenta_merge_states_args;
latenta_status latenta_merge_states_args_init(latenta_merge_states_args* target, uint32_t abi);

/// Joins attention over disjoint sets of keys:
///
///   lse = ln sum_i exp(lses[i]),  out = sum_i exp(lses[i] - lse) * outs[i]
///
/// An LSE of -inf or +inf marks an empty state, whose output is not read. If all are empty the
/// result is (0, -inf).
latenta_status latenta_merge_states(const latenta_merge_states_args* args,
                                    const latenta_context* context);
latenta_status latenta_merge_states_workspace_size(const latenta_merge_states_args* args,
                                                   const latenta_context* context, size_t* bytes);

/// Rows and columns of an fp8 weight that share a scale.
#define LATENTA_WEIGHT_BLOCK (128)

/// The most inputs of an int8 projection; any sum of that many products fits 32 bits.
#define LATENTA_MAX_INT8_INPUTS ((1 << 17) - 1)

/// Outputs in a panel of a packed weight.
#define LATENTA_PACKED_COLUMNS (64)

/// x . weight^T + bias, in the form that the weight's dtype and `input_scale` give it:
///
///   a value dtype           x . weight^T
///   LATENTA_DTYPE_FLOAT8_E4M3             x . (weight[n,k] * scale[n / 128, k / 128])^T
///   the same, scale [n]     x . (weight[n,k] * scale[n])^T
///   LATENTA_DTYPE_INT8 with weight_only  x . (weight[n,k] * scale[n])^T
///   LATENTA_DTYPE_INT8                   (i8(x / s) . weight^T) * s * scale[n], with s = max|x| /
///   127 a token LATENTA_DTYPE_INT8 with input_scale  (i8(x / input_scale + input_offset) .
///   weight^T + int_bias) * scale[n]
///
/// i8 rounds half to even, and saturates. Sums of integers are exact. A weight of values has x's
/// dtype, or any value dtype if x is float32. Only i8 rounds x.
typedef struct latenta_projection {
  uint32_t stamp;
  /// [outputs, inputs], dense along either axis
  latenta_tensor weight;
  /// [outputs], any value dtype. Optional.
  latenta_tensor bias;
  /// float32, with any strides. Optional.
  latenta_tensor scale;
  /// [1], float32. Optional.
  latenta_tensor input_scale;
  /// [1], float32. Optional.
  latenta_tensor input_offset;
  /// [outputs], int32. Optional.
  latenta_tensor int_bias;
  /// `weight` is the dense result of `pack_weight`. Only on the CPU. With `latenta_head_rows`, it
  /// is not int8, and each head takes all of its rows, which are whole panels.
  bool packed;
  /// An int8 weight is dequantised, and x is not rounded. It then takes no `input_scale`.
  bool weight_only;
} latenta_projection;
latenta_status latenta_projection_init(latenta_projection* target, uint32_t abi);

/// The rows of a weight that each of H heads uses: some of its outputs / H.
typedef struct latenta_head_rows {
  uint32_t stamp;
  int64_t first;
  /// Sum over those rows, as in x . weight, rather than along them. On a GPU, a dequantised weight
  /// is then rounded to x's dtype, unless `out` is float32.
  bool transposed;
} latenta_head_rows;
latenta_status latenta_head_rows_init(latenta_head_rows* target, uint32_t abi);

typedef struct latenta_project_args {
  uint32_t stamp;
  /// [T, H, K]; H is 1 without `head_rows`
  latenta_tensor x;
  latenta_projection projection;
  /// With this, int8 weights are dequantised and x stays as it is; no bias or input_scale is taken.
  /// Optional.
  const latenta_head_rows* head_rows;
  /// Result [T, H, N], any value dtype
  latenta_tensor out;
} latenta_project_args;
latenta_status latenta_project_args_init(latenta_project_args* target, uint32_t abi);

/// Applies a projection of any form, or each head's part of one.
latenta_status latenta_project(const latenta_project_args* args, const latenta_context* context);
latenta_status latenta_project_workspace_size(const latenta_project_args* args,
                                              const latenta_context* context, size_t* bytes);

typedef struct latenta_topk_indices_args {
  uint32_t stamp;
  /// [T, N], any value dtype; N is below 2^31
  latenta_tensor scores;
  /// [T]; a row's later scores are never read
  latenta_tensor lengths;
  /// Result [T, k], int32
  latenta_tensor out;
} latenta_topk_indices_args;
latenta_status latenta_topk_indices_args_init(latenta_topk_indices_args* target, uint32_t abi);

/// The places of each row's k highest scores, in rising order, then -1. Ties go to the lower place,
/// and -0 ties with 0. Every NaN ranks above infinity, so that a fault is not hidden. Fails for a
/// length outside [0, N].
latenta_status latenta_topk_indices(const latenta_topk_indices_args* args,
                                    const latenta_context* context);
latenta_status latenta_topk_indices_workspace_size(const latenta_topk_indices_args* args,
                                                   const latenta_context* context, size_t* bytes);

// One attention call, and four wrappers that fill it in for the usual kinds of keys.

/// A set of keys and values, with a way to name its rows and a mask of its own.
///
/// The keys are `cache` or `k`. The values are `value_cache` or `v`; without either, the keys are
/// also the values. A cache that has separate values holds Hkv heads side by side in each row.
/// Otherwise it has one head, as in MLA. Hkv divides H.
///
/// Exactly one of these names the rows. It also gives the shape of `k`, `v` and `k_rope`:
///
///   block_table    pages    [pages, page_size, Hkv, D]
///   indices        slots    [pages, page_size, Hkv, D]
///   cu_seqlens_k   packed   [Tk, Hkv, D]; in a cache, key j is slot j
///   k_lens         padded   [B, Hkv, S, D]; in a cache, each sequence has S = slots / B slots
///
/// With `indices`, each token is a sequence, and masks count the places in its list.
typedef struct latenta_segment {
  uint32_t stamp;
  latenta_latent_cache cache;
  /// [T, k] slots. A negative one is none, and a repeated one counts again. Optional.
  latenta_tensor indices;
  /// [T]; a row's later indices are never read. Optional.
  latenta_tensor counts;
  /// [B, pages]; entries past a length are never read. Optional.
  latenta_tensor block_table;
  /// [B], the new tokens included. Optional.
  latenta_tensor seq_lens;
  /// [B + 1]; without it, each sequence has one query. Optional.
  latenta_tensor cu_seqlens_q;
  /// Query i of Lq sees key j of Lk when j <= i + Lk - Lq. Default: true.
  bool causal;
  /// Of the keys that a query would see, it sees only the newest so many. Default: LATENTA_NONE.
  int64_t window;
  /// [T]. Query t sees no more than the first `visible[t]` keys of its sequence. Optional.
  latenta_tensor visible;
  /// [T]. Query t sees none of the first `first_visible[t]` keys of its sequence. Optional.
  latenta_tensor first_visible;
  /// [B or 1, Lq, Lk] or larger; LATENTA_DTYPE_BOOL, LATENTA_DTYPE_INT8 or LATENTA_DTYPE_UINT8.
  /// Where it is not zero, query i of a sequence does not see its key j. Optional.
  latenta_tensor hide;
  /// [B + 1], from 0 to Tk. Optional.
  latenta_tensor cu_seqlens_k;
  /// [B], the number of keys in each sequence. Optional.
  latenta_tensor k_lens;
  /// [B], the place of each first key; 0 by default. Optional.
  latenta_tensor k_starts;
  /// Its latent holds the values. Optional.
  const latenta_latent_cache* value_cache;
  /// A value dtype, LATENTA_DTYPE_FLOAT8_E4M3 or LATENTA_DTYPE_INT8. Optional.
  latenta_tensor k;
  /// Likewise. Optional.
  latenta_tensor v;
  /// More channels of `k`, with Hkv heads or one. Optional.
  latenta_tensor k_rope;
  /// An 8-bit `k` stands for itself times this. It is float32, and broadcasts to the leading axes
  /// of `k` and a last axis of groups, which split a head's channels evenly. Optional.
  latenta_tensor k_scale;
  /// The same for `v`. Optional.
  latenta_tensor v_scale;
  /// In `k`, `v` and `k_rope`, each head's part of a page is dense and has a cache's NZ layout.
  bool nz;
  /// [B or 1, H or 1, Lq, Lk] or larger; any value dtype. It is added to the scaled, capped score
  /// of query i of a sequence and its key j. An entry of -inf hides that key. Optional.
  latenta_tensor bias;
  /// [H], float32. It multiplies each head's finite `bias`, as in ALiBi. Optional.
  latenta_tensor bias_slopes;
} latenta_segment;
latenta_status latenta_segment_init(latenta_segment* target, uint32_t abi);

typedef struct latenta_attention_args {
  uint32_t stamp;
  /// [T, H, Dk], in the keys' dtype or in float32
  latenta_tensor q;
  /// [T, H, R]: more channels of `q`. Optional.
  latenta_tensor q_rope;
  /// [T, H], float32. `q` is then LATENTA_DTYPE_INT8, and stands for itself times this. Optional.
  latenta_tensor q_scale;
  /// One or more, each in any format
  struct {
    const latenta_segment* items;
    int64_t count;
  } segments;
  /// Required
  float scale;
  /// [H], float32: a further score, whose value is zero. It shrinks `out`, and is not in `lse`.
  /// Optional.
  latenta_tensor sink;
  /// Lets a kernel round probabilities to the inputs' 16 bits where that is faster. An output may
  /// then be off by a further 2^-8 * (sum(p * |value|) + |out|), which shows if values cancel.
  bool round_probabilities;
  /// Needs int8 keys or values. Where their groups are multiples of 128, it lets a CPU round `q`
  /// and the probabilities to int8 too, which is faster and adds an error like the cache's own.
  /// Over ggml's blocks, it lets a CPU round only `q` and `q_rope`, in groups of 32.
  bool integer_products;
  /// On a GPU, gives a row the same bits whatever its batch mates, as the CPU always does.
  bool batch_invariant;
  /// Result [T, H, Dv], any value dtype
  latenta_tensor out;
  /// Result [T, H], float32, natural log. Optional.
  latenta_tensor lse;
  /// Result [T, H], float32; without the sink. Optional.
  latenta_tensor max_logits;
  /// Positive. Each scaled score s becomes softcap * tanh(s / softcap). The sink is not capped.
  /// Default: LATENTA_NONE.
  float softcap;
} latenta_attention_args;
latenta_status latenta_attention_args_init(latenta_attention_args* target, uint32_t abi);

/// Computes one softmax over the keys of all segments:
///
///   score[t,h,j] = scale * (q[t,h] . k[j] + q_rope[t,h] . rope[j])
///   score = softcap * tanh(score / softcap) + bias_slopes[h] * bias[b,h,i,j], where given
///   out = softmax(score) . v
///
/// A row that sees no key is (0, -inf). Fails for a length, a page or a slot that the tensors do
/// not hold.
latenta_status latenta_attention(const latenta_attention_args* args,
                                 const latenta_context* context);
latenta_status latenta_attention_workspace_size(const latenta_attention_args* args,
                                                const latenta_context* context, size_t* bytes);

// Each wrapper's members make the first latenta_segment and the latenta_attention_args, and mean
// what they do there. `segments` are further ones. An `lse` that is left unset is not computed.

/// Attention in the latent space, over a paged cache.
typedef struct latenta_mla_decode_args {
  uint32_t stamp;
  /// [T, H, C]
  latenta_tensor q_latent;
  /// [T, H, R]
  latenta_tensor q_rope;
  latenta_latent_cache cache;
  latenta_tensor block_table;
  latenta_tensor seq_lens;
  /// Optional.
  latenta_tensor cu_seqlens_q;
  /// Required.
  float scale;
  /// Default: true.
  bool causal;
  bool round_probabilities;
  bool batch_invariant;
  /// Result [T, H, C]
  latenta_tensor out;
  latenta_tensor lse;
  /// Optional.
  latenta_tensor visible;
  bool integer_products;
  /// Optional.
  latenta_tensor sink;
  /// Default: LATENTA_NONE.
  int64_t window;
  struct {
    const latenta_segment* items;
    int64_t count;
  } segments;
  /// Optional.
  latenta_tensor first_visible;
  /// Optional.
  latenta_tensor hide;
  /// Optional.
  latenta_tensor q_scale;
  /// Optional.
  latenta_tensor max_logits;
  /// Default: LATENTA_NONE.
  float softcap;
  /// Optional.
  latenta_tensor bias;
  /// Optional.
  latenta_tensor bias_slopes;
} latenta_mla_decode_args;
latenta_status latenta_mla_decode_args_init(latenta_mla_decode_args* target, uint32_t abi);

latenta_status latenta_mla_decode(const latenta_mla_decode_args* args,
                                  const latenta_context* context);
latenta_status latenta_mla_decode_workspace_size(const latenta_mla_decode_args* args,
                                                 const latenta_context* context, size_t* bytes);

/// Attention in the latent space, over each token's own slots.
typedef struct latenta_sparse_mla_args {
  uint32_t stamp;
  /// [T, H, C]
  latenta_tensor q_latent;
  /// [T, H, R]
  latenta_tensor q_rope;
  latenta_latent_cache cache;
  latenta_tensor indices;
  /// Optional.
  latenta_tensor counts;
  /// Optional.
  latenta_tensor sink;
  /// Required.
  float scale;
  bool round_probabilities;
  bool batch_invariant;
  /// Result [T, H, C]
  latenta_tensor out;
  latenta_tensor lse;
  /// Optional.
  latenta_tensor max_logits;
  bool integer_products;
  struct {
    const latenta_segment* items;
    int64_t count;
  } segments;
  /// Optional.
  latenta_tensor visible;
  /// Optional.
  latenta_tensor first_visible;
  /// [T or 1, 1, k]. Optional.
  latenta_tensor hide;
  /// Default: LATENTA_NONE.
  int64_t window;
  /// Optional.
  latenta_tensor q_scale;
  /// Default: LATENTA_NONE.
  float softcap;
  /// [T or 1, H or 1, 1, k]. Optional.
  latenta_tensor bias;
  /// Optional.
  latenta_tensor bias_slopes;
} latenta_sparse_mla_args;
latenta_status latenta_sparse_mla_args_init(latenta_sparse_mla_args* target, uint32_t abi);

latenta_status latenta_sparse_mla(const latenta_sparse_mla_args* args,
                                  const latenta_context* context);
latenta_status latenta_sparse_mla_workspace_size(const latenta_sparse_mla_args* args,
                                                 const latenta_context* context, size_t* bytes);

/// Attention over paged keys and values that groups of heads share.
typedef struct latenta_paged_attention_args {
  uint32_t stamp;
  /// [T, H, Dk]
  latenta_tensor q;
  /// [pages, page_size, Hkv, Dk]
  latenta_tensor k_cache;
  /// [pages, page_size, Hkv, Dv]
  latenta_tensor v_cache;
  latenta_tensor block_table;
  latenta_tensor seq_lens;
  /// Optional.
  latenta_tensor cu_seqlens_q;
  /// Optional.
  latenta_tensor q_rope;
  /// [pages, page_size, Hkv or 1, R]. Optional.
  latenta_tensor rope_cache;
  bool nz;
  /// Required.
  float scale;
  /// Default: true.
  bool causal;
  bool round_probabilities;
  bool batch_invariant;
  /// Result [T, H, Dv]
  latenta_tensor out;
  latenta_tensor lse;
  /// Optional.
  latenta_tensor visible;
  /// Optional.
  latenta_tensor sink;
  /// Default: LATENTA_NONE.
  int64_t window;
  /// Optional.
  latenta_tensor first_visible;
  /// Optional.
  latenta_tensor hide;
  /// Optional.
  latenta_tensor k_scale;
  /// Optional.
  latenta_tensor v_scale;
  /// In place of `k_cache` and `rope_cache`. Optional.
  const latenta_latent_cache* key_cache;
  /// In place of `v_cache`. Optional.
  const latenta_latent_cache* value_cache;
  struct {
    const latenta_segment* items;
    int64_t count;
  } segments;
  /// Optional.
  latenta_tensor q_scale;
  bool integer_products;
  /// Optional.
  latenta_tensor max_logits;
  /// Default: LATENTA_NONE.
  float softcap;
  /// Optional.
  latenta_tensor bias;
  /// Optional.
  latenta_tensor bias_slopes;
} latenta_paged_attention_args;
latenta_status latenta_paged_attention_args_init(latenta_paged_attention_args* target,
                                                 uint32_t abi);

latenta_status latenta_paged_attention(const latenta_paged_attention_args* args,
                                       const latenta_context* context);
latenta_status latenta_paged_attention_workspace_size(const latenta_paged_attention_args* args,
                                                      const latenta_context* context,
                                                      size_t* bytes);

/// Attention within each sequence of a batch, over packed or padded keys and values.
typedef struct latenta_varlen_attention_args {
  uint32_t stamp;
  /// [T, H, Dk]
  latenta_tensor q;
  /// [Tk, Hkv, Dk] with `cu_seqlens_k`, or [B, Hkv, S, Dk] with `k_lens`
  latenta_tensor k;
  /// Like `k`, with Dv channels
  latenta_tensor v;
  latenta_tensor cu_seqlens_q;
  /// Optional.
  latenta_tensor cu_seqlens_k;
  /// Optional.
  latenta_tensor k_lens;
  /// Optional.
  latenta_tensor k_starts;
  /// Optional.
  latenta_tensor q_rope;
  /// Optional.
  latenta_tensor k_rope;
  /// Required.
  float scale;
  /// Default: true.
  bool causal;
  bool round_probabilities;
  bool batch_invariant;
  /// Result [T, H, Dv]
  latenta_tensor out;
  latenta_tensor lse;
  /// Optional.
  latenta_tensor visible;
  /// Optional.
  latenta_tensor sink;
  /// Default: LATENTA_NONE.
  int64_t window;
  /// Optional.
  latenta_tensor first_visible;
  /// Optional.
  latenta_tensor hide;
  /// Optional.
  latenta_tensor k_scale;
  /// Optional.
  latenta_tensor v_scale;
  /// In place of `k` and `k_rope`. Optional.
  const latenta_latent_cache* key_cache;
  /// In place of `v`. Optional.
  const latenta_latent_cache* value_cache;
  struct {
    const latenta_segment* items;
    int64_t count;
  } segments;
  /// Optional.
  latenta_tensor q_scale;
  bool integer_products;
  /// Optional.
  latenta_tensor max_logits;
  /// Default: LATENTA_NONE.
  float softcap;
  /// Optional.
  latenta_tensor bias;
  /// Optional.
  latenta_tensor bias_slopes;
} latenta_varlen_attention_args;
latenta_status latenta_varlen_attention_args_init(latenta_varlen_attention_args* target,
                                                  uint32_t abi);

latenta_status latenta_varlen_attention(const latenta_varlen_attention_args* args,
                                        const latenta_context* context);
latenta_status latenta_varlen_attention_workspace_size(const latenta_varlen_attention_args* args,
                                                       const latenta_context* context,
                                                       size_t* bytes);

typedef struct latenta_index_scores_args {
  uint32_t stamp;
  /// [T, H, D], in the cache's dtype or float32
  latenta_tensor q;
  /// [T, H], any value dtype
  latenta_tensor head_weights;
  /// Its latent is the key, and R is 0
  latenta_latent_cache key_cache;
  /// [B, pages per sequence]
  latenta_tensor block_table;
  /// [B], the new tokens included; at most N
  latenta_tensor seq_lens;
  /// [B + 1]; without it, one query a sequence. Optional.
  latenta_tensor cu_seqlens_q;
  /// As in latenta_mla_decode_args. Default: true.
  bool causal;
  /// Result [T, N], float32
  latenta_tensor out;
  /// [T]. Token t sees only the keys from `first_visible[t]` on, and before `visible[t]`. Optional.
  latenta_tensor visible;
  /// Optional.
  latenta_tensor first_visible;
} latenta_index_scores_args;
latenta_status latenta_index_scores_args_init(latenta_index_scores_args* target, uint32_t abi);

/// out[t,s] = (H * D)^-1/2 * sum_h head_weights[t,h] * relu(q[t,h] . key[s]) for each key s that
/// token t sees, and -inf elsewhere. Fails as mla_decode does.
latenta_status latenta_index_scores(const latenta_index_scores_args* args,
                                    const latenta_context* context);
latenta_status latenta_index_scores_workspace_size(const latenta_index_scores_args* args,
                                                   const latenta_context* context, size_t* bytes);

/// x / sqrt(mean(x^2) + eps) * (offset + weight); without a weight, that last factor is 1.
typedef struct latenta_head_norm {
  uint32_t stamp;
  /// [D], any value dtype. Optional.
  latenta_tensor weight;
  /// Default: 1e-6.
  float eps;
  float offset;
} latenta_head_norm;
latenta_status latenta_head_norm_init(latenta_head_norm* target, uint32_t abi);

/// Where keys and values are cached. Slot s is row s % page_size of page s / page_size. A cache has
/// q's dtype, or any dtype if q is float32.
typedef struct latenta_head_cache {
  uint32_t stamp;
  /// Result [pages, page_size, Hkv, Dk]; left empty with `key_cache`
  latenta_tensor keys;
  /// [T]. A negative slot skips the write. If that token's position is also out of range, the token
  /// is left unrotated.
  latenta_tensor slots;
  /// [T, Hkv, Dv]. Optional.
  latenta_tensor v;
  /// Result [pages, page_size, Hkv, Dv]; given with `v`. Optional.
  latenta_tensor values;
  /// Result, in place of `keys`: a cache in any format, with C = Hkv * Dk and R = 0. It gets the
  /// rotated `k`, as write_cache stores it. Optional.
  const latenta_latent_cache* key_cache;
  /// Result, in place of `values`; C = Hkv * Dv. Optional.
  const latenta_latent_cache* value_cache;
} latenta_head_cache;
latenta_status latenta_head_cache_init(latenta_head_cache* target, uint32_t abi);

typedef struct latenta_mrope_args {
  uint32_t stamp;
  /// [T, H, D], rotated in place; D is at least R
  latenta_tensor q;
  /// [T, Hkv, Dk], likewise, in q's dtype. Optional.
  latenta_tensor k;
  /// Rows of cos_sin: [T], or [3, T] for time, height and width
  latenta_tensor positions;
  /// [P, R]: R/2 cosines, R/2 sines; any value dtype
  latenta_tensor cos_sin;
  /// How many of the R/2 frequencies follow each row of [3, T] positions. Optional: 3 of them.
  const int64_t* sections;
  bool interleave_sections;
  /// Or LATENTA_PAIRING_ADJACENT. Default: LATENTA_PAIRING_HALVES.
  latenta_pairing pairing;
  /// In place of `sections`, for positions [A, T]: the row that each cosine of `cos_sin` follows.
  /// Optional.
  latenta_tensor axes;
  /// `cos_sin` is [P, 2R]: each channel takes the cosine and the sine in its own column.
  bool per_channel;
  /// The first of the R that rotate
  int64_t first_channel;
  /// Rotates back
  bool inverse;
  /// Optional.
  const latenta_head_norm* q_norm;
  /// Optional.
  const latenta_head_norm* k_norm;
  /// The norms follow the rotation
  bool norm_after;
  /// Optional.
  const latenta_head_cache* cache;
} latenta_mrope_args;
latenta_status latenta_mrope_args_init(latenta_mrope_args* target, uint32_t abi);

/// Rotates each pair (a, b) of a head's first R channels into (a cos - b sin, b cos + a sin). With
/// sections (s0, s1, s2), frequency i takes its position from row
///
///   in chunks:    0 if i < s0;  1 if i < s0 + s1;  else 2
///   interleaved:  1 if i % 3 = 1 and i < 3 s1;  2 if i % 3 = 2 and i < 3 s2;  else 0
///
/// Norms, rotation and the write of a tensor cache are one pass, with one rounding. Only the
/// members from `axes` on need a workspace. Fails for a position outside cos_sin.
latenta_status latenta_mrope(const latenta_mrope_args* args, const latenta_context* context);
latenta_status latenta_mrope_workspace_size(const latenta_mrope_args* args,
                                            const latenta_context* context, size_t* bytes);

/// x / sqrt(mean(x^2) + eps) * weight + bias
typedef struct latenta_rms_norm {
  uint32_t stamp;
  /// [width], any value dtype
  latenta_tensor weight;
  /// Optional.
  latenta_tensor bias;
  /// Default: 1e-6.
  float eps;
} latenta_rms_norm;
latenta_status latenta_rms_norm_init(latenta_rms_norm* target, uint32_t abi);

/// D hidden width, Q query rank, N no-rope key width, V value width.
typedef struct latenta_mla_weights {
  uint32_t stamp;
  int64_t heads;
  /// [Q, D]; absent in a model without query rank. Optional.
  const latenta_projection* q_down;
  /// [Q]; present exactly when q_down is. Optional.
  const latenta_rms_norm* q_norm;
  /// [H * (N + R), Q], or [H * (N + R), D] without q_down
  latenta_projection q_up;
  /// [C + R, D]
  latenta_projection kv_down;
  /// [C]
  latenta_rms_norm kv_norm;
  /// [H * (N + V), C]; taken as with latenta_head_rows
  latenta_projection kv_up;
  /// Default: LATENTA_PAIRING_HALVES.
  latenta_pairing pairing;
  /// Multiplies the normalised latent. Default: 1.
  float latent_scale;
} latenta_mla_weights;
latenta_status latenta_mla_weights_init(latenta_mla_weights* target, uint32_t abi);

typedef struct latenta_mla_preprocess_args {
  uint32_t stamp;
  /// [T, D], in the cache's dtype or float32
  latenta_tensor hidden;
  latenta_mla_weights weights;
  /// [P, R]: R/2 cosines, R/2 sines. Needed to rotate. Optional.
  latenta_tensor cos_sin;
  /// [T] rows of cos_sin. Needed to rotate. Optional.
  latenta_tensor positions;
  /// Result
  latenta_latent_cache cache;
  /// [T]; negative: not cached, and the position may hold anything
  latenta_tensor slots;
  /// [T], float32; multiplies q and q_rope. Optional.
  latenta_tensor query_scale;
  /// Default: true.
  bool absorb;
  /// Result [T, H, C] if absorb, else [T, H, N]
  latenta_tensor q;
  /// Result [T, H, R]
  latenta_tensor q_rope;
  /// Result [T, Q]; present exactly when q_down is. Optional.
  latenta_tensor q_inner;
  /// [H], float32. `q` is then LATENTA_DTYPE_INT8: the absorbed query, rounded as ever, times its
  /// head's factor. Optional.
  latenta_tensor q_factors;
  /// `cos_sin` is [P, 2R], with a cosine and a sine for each channel. Needs LATENTA_PAIRING_HALVES.
  bool per_channel;
  /// Rounds where Ascend's kernel does: each projection's result to the activations' dtype, and
  /// each value to float16 before it becomes int8. An int8 q_up takes q_inner unrounded.
  bool ascend_rounding;
} latenta_mla_preprocess_args;
latenta_status latenta_mla_preprocess_args_init(latenta_mla_preprocess_args* target, uint32_t abi);

/// Everything between the hidden state and attention:
///
///   q_inner = q_norm(q_down(hidden));  [q_nope | q_pe] = q_up(q_inner), head by head
///   [c | k_pe] = kv_down(hidden);      cache[slots] = (kv_norm(c), rotate(k_pe))
///   q_rope = rotate(q_pe);             q = absorb ? q_nope . W_uk : q_nope
///
/// W_uk[h] is the first N rows of head h in kv_up. Fails for a slot past the end of the cache, and
/// for a cached token whose position is outside cos_sin.
latenta_status latenta_mla_preprocess(const latenta_mla_preprocess_args* args,
                                      const latenta_context* context);
latenta_status latenta_mla_preprocess_workspace_size(const latenta_mla_preprocess_args* args,
                                                     const latenta_context* context, size_t* bytes);

/// With m = `rate`, group g is tokens g m to g m + m - 1 of a sequence. n is 2 with `overlap`, else
/// 1, and D is the width of an entry.
typedef struct latenta_compress_args {
  uint32_t stamp;
  /// [T, n D], any value dtype
  latenta_tensor values;
  /// Likewise; needed unless n m is 1. Optional.
  latenta_tensor gates;
  int64_t rate;
  /// An entry pools the first D channels of the group before and the last D of its own group.
  bool overlap;
  /// [m, n D], added to the gates. Optional.
  latenta_tensor position_bias;
  /// Optional.
  const latenta_head_norm* norm;
  /// [P, R]: rotates an entry's last R channels, in adjacent pairs
  latenta_tensor cos_sin;
  /// [T]: the row of `cos_sin` for the entry that a token closes; by default g m. Those of other
  /// tokens may hold anything. Optional.
  latenta_tensor positions;
  /// [B], in tokens, the new ones included
  latenta_tensor seq_lens;
  /// [B + 1]
  latenta_tensor cu_seqlens_q;
  /// [pages, page_size, 2 n D]; needed with `gates`. It has the dtype of `values`, or else float32
  /// values and gates are rounded to its dtype. It keeps those of a sequence's last tokens: token p
  /// in page state_table[b, p / page_size % columns]. That ring needs n m - 1 rows, and each
  /// further row lets one more token be taken back. Optional.
  latenta_tensor state;
  /// [B, columns]. Optional.
  latenta_tensor state_table;
  /// Result, with C = D and no rope part
  latenta_latent_cache cache;
  /// [B, pages per sequence], which counts entries
  latenta_tensor block_table;
  /// Result [T, D], in the cache's dtype or float32: the entry that a token closes, before it is
  /// turned; zeros for other tokens. Optional.
  latenta_tensor unturned;
} latenta_compress_args;
latenta_status latenta_compress_args_init(latenta_compress_args* target, uint32_t abi);

/// DeepSeek-V4's compressor. Caches an entry for each group that the new tokens complete:
///
///   entry[g] = rotate(norm(sum_i softmax_i(gates[i] + bias[i % m]) * values[i]))
///
/// Each channel has a softmax of its own. Fails for a missing page or row of `cos_sin`.
latenta_status latenta_compress(const latenta_compress_args* args, const latenta_context* context);
latenta_status latenta_compress_workspace_size(const latenta_compress_args* args,
                                               const latenta_context* context, size_t* bytes);

// One MLA layer, dense or sparse, for a packed batch that mixes prefill and decode:
//
//   hidden -- prepare --> queries -- attend --> values -- project_out --> out
//
// `plan` looks at a step's lengths, once for all layers. `run` then does all three stages in one
// call. An engine that runs the first projections itself calls `rotate_and_cache` in place of
// `prepare`. D is the hidden width, I an indexer's heads and W their width.

/// (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias
typedef struct latenta_layer_norm {
  uint32_t stamp;
  /// [width], any value dtype
  latenta_tensor weight;
  latenta_tensor bias;
  /// Default: 1e-6.
  float eps;
} latenta_layer_norm;
latenta_status latenta_layer_norm_init(latenta_layer_norm* target, uint32_t abi);

/// Head h of a query takes slope[h] * (query_scale[t] - 1) + bias[h] in place of query_scale[t].
typedef struct latenta_head_scaling {
  uint32_t stamp;
  /// [heads], any value dtype
  latenta_tensor slope;
  latenta_tensor bias;
} latenta_head_scaling;
latenta_status latenta_head_scaling_init(latenta_head_scaling* target, uint32_t abi);

/// An index key pools m tokens' keys, as in latenta_compress_args. A query sees all tokens of its
/// best top_k / m groups and of the unfinished one, so top_k + 1 is a multiple of m.
typedef struct latenta_key_pooling {
  uint32_t stamp;
  /// [W, D]
  latenta_projection gates;
  /// [m, W]
  latenta_tensor position_bias;
} latenta_key_pooling;
latenta_status latenta_key_pooling_init(latenta_key_pooling* target, uint32_t abi);

/// Chooses the keys of a sparse layer. The first R channels of its queries and keys rotate.
typedef struct latenta_indexer_weights {
  uint32_t stamp;
  /// [I * W, query rank]
  latenta_projection q;
  /// [W, D]
  latenta_projection k;
  /// [W]
  latenta_layer_norm k_norm;
  /// [I, D]; may have a dtype of its own
  latenta_projection head_weights;
  /// Default: LATENTA_PAIRING_HALVES.
  latenta_pairing pairing;
  /// The last R channels rotate instead
  bool turns_last;
  /// [D]. With it, `q` takes the normalised hidden state. Optional.
  const latenta_layer_norm* input_norm;
  /// Optional.
  const latenta_head_scaling* head_scaling;
  /// Optional.
  const latenta_key_pooling* pooling;
} latenta_indexer_weights;
latenta_status latenta_indexer_weights_init(latenta_indexer_weights* target, uint32_t abi);

/// Copies of W_uk and W_uv for bmm_transpose_fp8, each with a float32 scale [H].
typedef struct latenta_fp8_heads {
  uint32_t stamp;
  /// [H, N, C]
  latenta_tensor w_uk;
  latenta_tensor w_uk_scale;
  /// [H, C, V]
  latenta_tensor w_uv;
  latenta_tensor w_uv_scale;
} latenta_fp8_heads;
latenta_status latenta_fp8_heads_init(latenta_fp8_heads* target, uint32_t abi);

typedef struct latenta_layer_weights {
  uint32_t stamp;
  /// `attend` needs only its `heads` and `kv_up`
  latenta_mla_weights attention;
  /// [D, H * V]
  latenta_projection out;
  /// Of the softmax; required
  float scale;
  /// A sparse layer attends to so many keys. Default: LATENTA_NONE.
  int64_t top_k;
  /// Without one, it takes an earlier layer's choice. Optional.
  const latenta_indexer_weights* indexer;
  /// If set, they enter and leave the latent space. Optional.
  const latenta_fp8_heads* fp8_heads;
  /// [H, D] or [H * V, D]. The values are multiplied by the sigmoid of its result. Optional.
  const latenta_projection* gate;
  /// `q_up` takes q_inner and then q_down's own result, and gives each head V gates after its
  /// query.
  bool gated_queries;
  /// As in latenta_attention_args. Optional.
  latenta_tensor sink;
  /// Likewise; not in a sparse layer. Default: LATENTA_NONE.
  int64_t window;
  /// [R], of the rope key before it is rotated. Optional.
  const latenta_rms_norm* rope_norm;
  /// Optional.
  const latenta_head_scaling* head_scaling;
  /// An earlier layer writes the cache, and `kv_down` and `kv_norm` are not read.
  bool shares_latents;
} latenta_layer_weights;
latenta_status latenta_layer_weights_init(latenta_layer_weights* target, uint32_t abi);

/// The last three are those of latenta_attention_args.
typedef struct latenta_layer_options {
  uint32_t stamp;
  /// Earlier tokens whose keys are expanded at once. Default: 2048.
  int64_t context_chunk;
  bool round_probabilities;
  bool batch_invariant;
  bool integer_products;
} latenta_layer_options;
latenta_status latenta_layer_options_init(latenta_layer_options* target, uint32_t abi);

typedef struct latenta_layer {
  uint32_t stamp;
  latenta_layer_weights weights;
  latenta_latent_cache cache;
  /// An indexer's keys, as latents with R = 0. Optional.
  const latenta_latent_cache* key_cache;
  latenta_layer_options options;
  /// With latenta_key_pooling: `state` of latenta_compress_args. Optional.
  latenta_tensor key_state;
} latenta_layer;
latenta_status latenta_layer_init(latenta_layer* target, uint32_t abi);

typedef int32_t latenta_path;
enum {
  /// Attends in the latent space
  LATENTA_PATH_ABSORBED = 0,
  /// Expands its keys for each head; all of them are new
  LATENTA_PATH_FRESH = 1,
  /// Expands its keys, the earlier ones in chunks
  LATENTA_PATH_CONTINUED = 2,
  /// Attends in the latent space, to the keys that an indexer chose
  LATENTA_PATH_SPARSE = 3,
};

/// Neighbouring sequences that take one path together.
typedef struct latenta_route {
  uint32_t stamp;
  /// Default: LATENTA_PATH_ABSORBED.
  latenta_path path;
  int64_t first_sequence;
  int64_t sequences;
  int64_t first_token;
  int64_t tokens;
  /// No sequence has more keys. Exact for a lone prefill.
  int64_t longest;
} latenta_route;
latenta_status latenta_route_init(latenta_route* target, uint32_t abi);

/// What a plan depends on. Layers that agree in these can share one.
typedef struct latenta_layer_shape {
  uint32_t stamp;
  int64_t latent_dim;
  int64_t nope_dim;
  int64_t value_dim;
  /// Default: LATENTA_NONE.
  int64_t top_k;
} latenta_layer_shape;
latenta_status latenta_layer_shape_init(latenta_layer_shape* target, uint32_t abi);

/// The new tokens of B sequences, packed one sequence after another. All layers share it.
typedef struct latenta_step {
  uint32_t stamp;
  struct {
    const latenta_route* items;
    int64_t count;
  } plan;
  /// [B, pages per sequence]
  latenta_tensor block_table;
  /// [B], the new tokens included
  latenta_tensor seq_lens;
  /// [B + 1]
  latenta_tensor cu_seqlens_q;
  /// [T]; negative: not cached
  latenta_tensor slots;
  /// [T] rows of cos_sin. Optional.
  latenta_tensor positions;
  /// As in latenta_mla_preprocess_args, like the next. Optional.
  latenta_tensor cos_sin;
  /// [T]. Optional.
  latenta_tensor query_scale;
  /// If false, the new tokens are not among their sequences' keys, and each sees all of those.
  /// Default: true.
  bool causal;
  /// [T, top_k], int64 and dense; needed if the plan has a sparse route. A layer with an indexer
  /// writes the slots that it chooses there, and a layer without one reads them. Optional.
  latenta_tensor selection;
  /// Of `key_cache`; by default `block_table`. Optional.
  latenta_tensor key_block_table;
  /// Likewise. Optional.
  latenta_tensor key_slots;
  /// Of `key_state`; by default `block_table`. Optional.
  latenta_tensor state_table;
} latenta_step;
latenta_status latenta_step_init(latenta_step* target, uint32_t abi);

/// What `prepare` leaves for `attend`.
typedef struct latenta_queries {
  uint32_t stamp;
  /// [T, H, C] if `absorbed`, else [T, H, N]
  latenta_tensor q;
  /// [T, H, R]
  latenta_tensor q_rope;
  /// Needs a plan whose routes are all absorbed or sparse
  bool absorbed;
  /// [T, I, W] and [T, I]. With them, `attend` chooses the keys of sparse routes. Optional.
  latenta_tensor index_q;
  /// Optional.
  latenta_tensor index_weights;
  /// [T, H, 1 or V]; their sigmoid scales the values. Optional.
  latenta_tensor gates;
} latenta_queries;
latenta_status latenta_queries_init(latenta_queries* target, uint32_t abi);

typedef struct latenta_layer_prepare_args {
  uint32_t stamp;
  const latenta_layer* layer;
  const latenta_step* step;
  /// [T, D], in the cache's dtype
  latenta_tensor hidden;
  /// Result
  latenta_queries queries;
} latenta_layer_prepare_args;
latenta_status latenta_layer_prepare_args_init(latenta_layer_prepare_args* target, uint32_t abi);

/// Projects, normalises and rotates; writes the new keys to the layer's caches.
latenta_status latenta_layer_prepare(const latenta_layer_prepare_args* args,
                                     const latenta_context* context);
latenta_status latenta_layer_prepare_workspace_size(const latenta_layer_prepare_args* args,
                                                    const latenta_context* context, size_t* bytes);

/// What an engine's own modules have projected and normalised, in the activations' dtype. Nothing
/// is rotated yet. Each of the four groups may be left out, and is then skipped.
typedef struct latenta_projected {
  uint32_t stamp;
  /// [T, H, N]. Optional.
  latenta_tensor q;
  /// [T, H, R]; given with `q`. Optional.
  latenta_tensor q_rope;
  /// [T, C], already multiplied by `latent_scale`. Optional.
  latenta_tensor latent;
  /// [T, R]; given with `latent`. Optional.
  latenta_tensor rope;
  /// [T, I, W]. Optional.
  latenta_tensor index_q;
  /// [T, W]. Optional.
  latenta_tensor index_k;
  /// [T, W]; given with `index_k` under latenta_key_pooling. Optional.
  latenta_tensor index_gates;
} latenta_projected;
latenta_status latenta_projected_init(latenta_projected* target, uint32_t abi);

typedef struct latenta_layer_rotate_and_cache_args {
  uint32_t stamp;
  /// Of its projections and norms, only `kv_up` is read
  const latenta_layer* layer;
  /// Its plan is not read
  const latenta_step* step;
  latenta_projected projected;
  /// Result: `q`, `q_rope` and `index_q`, each if it was projected
  latenta_queries queries;
} latenta_layer_rotate_and_cache_args;
latenta_status latenta_layer_rotate_and_cache_args_init(latenta_layer_rotate_and_cache_args* target,
                                                        uint32_t abi);

/// The part of `prepare` that follows the projections and norms: rotates queries and keys, scales
/// the queries, and writes the keys to the layer's caches.
latenta_status latenta_layer_rotate_and_cache(const latenta_layer_rotate_and_cache_args* args,
                                              const latenta_context* context);
latenta_status latenta_layer_rotate_and_cache_workspace_size(
    const latenta_layer_rotate_and_cache_args* args, const latenta_context* context, size_t* bytes);

typedef struct latenta_layer_attend_args {
  uint32_t stamp;
  const latenta_layer* layer;
  const latenta_step* step;
  latenta_queries queries;
  /// Result [T, H, V], in the cache's dtype
  latenta_tensor values;
} latenta_layer_attend_args;
latenta_status latenta_layer_attend_args_init(latenta_layer_attend_args* target, uint32_t abi);

/// Attends to the caches, which must hold the new keys already.
latenta_status latenta_layer_attend(const latenta_layer_attend_args* args,
                                    const latenta_context* context);
latenta_status latenta_layer_attend_workspace_size(const latenta_layer_attend_args* args,
                                                   const latenta_context* context, size_t* bytes);

typedef struct latenta_layer_project_out_args {
  uint32_t stamp;
  const latenta_layer* layer;
  /// [T, H, V], with dense rows
  latenta_tensor values;
  /// Result [T, D], any value dtype
  latenta_tensor out;
} latenta_layer_project_out_args;
latenta_status latenta_layer_project_out_args_init(latenta_layer_project_out_args* target,
                                                   uint32_t abi);

latenta_status latenta_layer_project_out(const latenta_layer_project_out_args* args,
                                         const latenta_context* context);
latenta_status latenta_layer_project_out_workspace_size(const latenta_layer_project_out_args* args,
                                                        const latenta_context* context,
                                                        size_t* bytes);

typedef struct latenta_layer_run_args {
  uint32_t stamp;
  const latenta_layer* layer;
  const latenta_step* step;
  /// [T, D], in the cache's dtype
  latenta_tensor hidden;
  /// Result [T, D]; or [T, H, V], to stop before `project_out`
  latenta_tensor out;
} latenta_layer_run_args;
latenta_status latenta_layer_run_args_init(latenta_layer_run_args* target, uint32_t abi);

/// Runs `prepare`, `attend` and `project_out`. Memory grows with the new tokens, and not with the
/// context.
latenta_status latenta_layer_run(const latenta_layer_run_args* args,
                                 const latenta_context* context);
latenta_status latenta_layer_run_workspace_size(const latenta_layer_run_args* args,
                                                const latenta_context* context, size_t* bytes);

// One attention layer of DeepSeek-V4 or V4.1, for a packed batch that mixes prefill and decode:
//
//   hidden -- prepare --> queries -- attend --> values -- project_out --> out
//
// Each token has one row of D channels, which is key and value for all H heads. A query sees the
// newest `window` rows, and entries that each pool `rate` tokens. The last R channels turn, in
// adjacent pairs. X is the hidden width, Q the query rank, I an indexer's heads and W their width.

/// The members are those of latenta_compress_args.
typedef struct latenta_compressor_weights {
  uint32_t stamp;
  /// [n D, X]
  latenta_projection values;
  /// [n D, X]. Optional.
  const latenta_projection* gates;
  /// Optional.
  latenta_tensor position_bias;
  latenta_head_norm norm;
  bool overlap;
} latenta_compressor_weights;
latenta_status latenta_compressor_weights_init(latenta_compressor_weights* target, uint32_t abi);

/// Its keys come from `compressor`, or from `k`. With neither, an earlier layer has cached them.
typedef struct latenta_entry_indexer_weights {
  uint32_t stamp;
  /// [I * W, Q]
  latenta_projection q;
  /// [I, X]
  latenta_projection head_weights;
  /// Optional.
  const latenta_compressor_weights* compressor;
  /// [W, D], of the layer's entries before they are turned. Optional.
  const latenta_projection* k;
  latenta_head_norm k_norm;
} latenta_entry_indexer_weights;
latenta_status latenta_entry_indexer_weights_init(latenta_entry_indexer_weights* target,
                                                  uint32_t abi);

/// One layer picks, for each token, its newest block of entries and those with the best scores. The
/// indexers of later layers choose only among them.
typedef struct latenta_candidates {
  uint32_t stamp;
  int64_t block_size;
  int64_t blocks;
  bool picks;
} latenta_candidates;
latenta_status latenta_candidates_init(latenta_candidates* target, uint32_t abi);

typedef struct latenta_compressed_weights {
  uint32_t stamp;
  int64_t heads;
  /// [Q, X]
  latenta_projection q_down;
  latenta_head_norm q_norm;
  /// [H * D, Q]
  latenta_projection q_up;
  /// If set, each query head gets a norm without a weight. Default: LATENTA_NONE.
  float head_eps;
  /// [D, X]
  latenta_projection kv;
  latenta_head_norm kv_norm;
  /// [H], float32
  latenta_tensor sink;
  /// Of the softmax; required
  float scale;
  /// G, which divides H * D
  int64_t groups;
  /// [G * O, H * D / G]: each group has rows of its own, as with latenta_head_rows
  latenta_projection out_down;
  /// [X, G * O]
  latenta_projection out_up;
  int64_t window;
  /// 0 in a layer that sees only its window
  int64_t rate;
  /// Without one, a layer with a rate reads the entries that an earlier layer has cached. Optional.
  const latenta_compressor_weights* compressor;
  /// A sparse layer sees so many entries. Default: LATENTA_NONE.
  int64_t top_k;
  /// Without one, a sparse layer takes an earlier layer's selection. Optional.
  const latenta_entry_indexer_weights* indexer;
  /// Optional.
  const latenta_candidates* candidates;
} latenta_compressed_weights;
latenta_status latenta_compressed_weights_init(latenta_compressed_weights* target, uint32_t abi);

/// Rows are latents with R = 0. Each cache has a page size of its own.
///
/// Caches with different tables may lie in one pool of blocks, page p of each in block p, if a step
/// uses no page through two tables. That is checked wherever index values are.
typedef struct latenta_compressed_caches {
  uint32_t stamp;
  latenta_latent_cache window;
  /// Optional.
  const latenta_latent_cache* entries;
  /// An indexer's. Optional.
  const latenta_latent_cache* keys;
  /// The compressor's, as in latenta_compress_args; any value dtype. Optional.
  latenta_tensor state;
  /// That of the indexer's compressor. Optional.
  latenta_tensor key_state;
} latenta_compressed_caches;
latenta_status latenta_compressed_caches_init(latenta_compressed_caches* target, uint32_t abi);

typedef struct latenta_compressed_layer {
  uint32_t stamp;
  latenta_compressed_weights weights;
  latenta_compressed_caches caches;
  /// As in latenta_attention_args
  bool round_probabilities;
  /// Likewise
  bool batch_invariant;
} latenta_compressed_layer;
latenta_status latenta_compressed_layer_init(latenta_compressed_layer* target, uint32_t abi);

/// The new tokens of B sequences, packed one sequence after another.
typedef struct latenta_compressed_step {
  uint32_t stamp;
  /// [B], the new tokens included
  latenta_tensor seq_lens;
  /// [B + 1]
  latenta_tensor cu_seqlens_q;
  /// No sequence is longer. It is all that a step reads on the host, so a captured step can be
  /// replayed with any lengths up to it.
  int64_t longest;
  /// [B, columns]. Token p lies in page window_table[b, p / page_size % columns], so the table may
  /// be a ring. Only the pages of the new tokens and their windows are read.
  latenta_tensor window_table;
  /// [B, pages per sequence], for `entries` and `keys`. Optional.
  latenta_tensor entry_table;
  /// For both states, as in latenta_compress_args. Optional.
  latenta_tensor state_table;
  /// [P, R]: R/2 cosines, R/2 sines
  latenta_tensor cos_sin;
  /// [T] rows of cos_sin; by default a token's place. Optional.
  latenta_tensor positions;
  /// [T], as `positions` of latenta_compress_args. Optional.
  latenta_tensor entry_positions;
  /// [T], each in [1, window], for a shorter window. Optional.
  latenta_tensor window_sizes;
  /// [T, top_k], int32. An indexer writes the numbers of its entries there, and a sparse layer
  /// without one reads them. Neither happens while longest / rate is at most top_k. Optional.
  latenta_tensor selection;
  /// [T, blocks], int32; likewise. Optional.
  latenta_tensor candidates;
} latenta_compressed_step;
latenta_status latenta_compressed_step_init(latenta_compressed_step* target, uint32_t abi);

typedef struct latenta_compressed_queries {
  uint32_t stamp;
  /// [T, H, D]
  latenta_tensor q;
  /// [T, I, W], and [T, I] in float32. Needed if the layer's indexer has to choose. Optional.
  latenta_tensor index_q;
  /// Optional.
  latenta_tensor index_weights;
} latenta_compressed_queries;
latenta_status latenta_compressed_queries_init(latenta_compressed_queries* target, uint32_t abi);

typedef struct latenta_compressed_prepare_args {
  uint32_t stamp;
  const latenta_compressed_layer* layer;
  const latenta_compressed_step* step;
  /// [T, X], in the caches' dtype
  latenta_tensor hidden;
  /// Result
  latenta_compressed_queries queries;
} latenta_compressed_prepare_args;
latenta_status latenta_compressed_prepare_args_init(latenta_compressed_prepare_args* target,
                                                    uint32_t abi);

/// Projects, normalises and rotates; compresses; writes all of the layer's caches.
latenta_status latenta_compressed_prepare(const latenta_compressed_prepare_args* args,
                                          const latenta_context* context);
latenta_status latenta_compressed_prepare_workspace_size(
    const latenta_compressed_prepare_args* args, const latenta_context* context, size_t* bytes);

typedef struct latenta_compressed_attend_args {
  uint32_t stamp;
  const latenta_compressed_layer* layer;
  const latenta_compressed_step* step;
  latenta_compressed_queries queries;
  /// Result [T, H, D], any value dtype; still turned
  latenta_tensor values;
} latenta_compressed_attend_args;
latenta_status latenta_compressed_attend_args_init(latenta_compressed_attend_args* target,
                                                   uint32_t abi);

/// One softmax over the window, the entries and the sink.
latenta_status latenta_compressed_attend(const latenta_compressed_attend_args* args,
                                         const latenta_context* context);
latenta_status latenta_compressed_attend_workspace_size(const latenta_compressed_attend_args* args,
                                                        const latenta_context* context,
                                                        size_t* bytes);

typedef struct latenta_compressed_project_out_args {
  uint32_t stamp;
  const latenta_compressed_weights* weights;
  /// [T, H, D]
  latenta_tensor values;
  latenta_tensor cos_sin;
  /// [T]
  latenta_tensor positions;
  /// Result [T, X], any value dtype
  latenta_tensor out;
} latenta_compressed_project_out_args;
latenta_status latenta_compressed_project_out_args_init(latenta_compressed_project_out_args* target,
                                                        uint32_t abi);

/// Turns the values back by their query's position, and projects each group, then all.
latenta_status latenta_compressed_project_out(const latenta_compressed_project_out_args* args,
                                              const latenta_context* context);
latenta_status latenta_compressed_project_out_workspace_size(
    const latenta_compressed_project_out_args* args, const latenta_context* context, size_t* bytes);

typedef struct latenta_compressed_run_args {
  uint32_t stamp;
  const latenta_compressed_layer* layer;
  const latenta_compressed_step* step;
  /// [T, X], in the caches' dtype
  latenta_tensor hidden;
  /// Result [T, X], any value dtype
  latenta_tensor out;
} latenta_compressed_run_args;
latenta_status latenta_compressed_run_args_init(latenta_compressed_run_args* target, uint32_t abi);

/// All three. Queries exist for a few hundred tokens at a time.
latenta_status latenta_compressed_run(const latenta_compressed_run_args* args,
                                      const latenta_context* context);
latenta_status latenta_compressed_run_workspace_size(const latenta_compressed_run_args* args,
                                                     const latenta_context* context, size_t* bytes);

/// Makes a cache of views of `entries`, which is uint8 [pages, page_size, bytes].
latenta_status latenta_cache_from_entries(const latenta_tensor* entries,
                                          const latenta_entry_layout* layout,
                                          latenta_latent_cache* cache);

/// Gives the size of one of those entries.
latenta_status latenta_entry_layout_bytes(const latenta_entry_layout* layout, int64_t* bytes);

/// Copies a weight [outputs, inputs] to `packed`, which is dense and has the same shape and dtype,
/// in the order that the CPU's kernels read. The outputs must be a multiple of
/// LATENTA_PACKED_COLUMNS, and the inputs a multiple of 4 in int8, and of 2 in bfloat16 and fp8.
latenta_status latenta_pack_weight(const latenta_tensor* weight, const latenta_tensor* packed,
                                   const latenta_context* context);

/// Gives what a plan for this layer depends on.
latenta_status latenta_layer_shape_of(const latenta_layer* layer, latenta_layer_shape* shape);

/// Gives each sequence the path that costs it fewer flops. `lengths` and `new_tokens` are on the
/// host, and agree with the step's `seq_lens` and `cu_seqlens_q`. It writes `*count` routes, which
/// are at most one for each sequence, to an array that has `capacity` of them.
latenta_status latenta_plan(const latenta_layer_shape* shape, const int64_t* lengths,
                            const int64_t* new_tokens, int64_t sequences, bool causal,
                            latenta_route* routes, int64_t capacity, int64_t* count);

/// Gives a plan of one route, for few new tokens in each sequence. It holds for any lengths up to
/// `longest`, so a step with this plan can be captured in a graph and replayed.
latenta_status latenta_plan_decode(const latenta_layer_shape* shape, int64_t sequences,
                                   int64_t tokens, int64_t longest, latenta_route* routes,
                                   int64_t capacity, int64_t* count);

// The strings that the following functions give are valid as long as the library is loaded.

/// Gives the library's version, such as "1.2.3".
latenta_status latenta_version(const char** text);

/// Gives the compiler that built the library.
latenta_status latenta_compiler(const char** text);

/// Gives the GPU architectures in this build, such as "80-real 90". It is empty without CUDA.
latenta_status latenta_cuda_architectures(const char** text);

/// Gives the number of instruction sets for which this build has CPU kernels.
latenta_status latenta_isa_count(int32_t* count);

/// Describes one of those sets, of which the fastest is first: its name, what it needs of a
/// processor, and whether this processor has that.
latenta_status latenta_isa_at(int32_t index, const char** name, const char** features,
                              bool* supported);

/// Tells whether a set's tests have passed on a real processor. Any other set is used only after it
/// agrees with the portable kernels in this process.
latenta_status latenta_has_run_on_hardware(const char* name, bool* has_run);

/// Gives the set that operators run on: the one that was selected, else the one that the variable
/// LATENTA_ISA names, else the fastest that is supported.
latenta_status latenta_active_isa(const char** name);

/// Switches all threads to a set. It fails if the set cannot run here.
latenta_status latenta_select_isa(const char* name);

// NOLINTEND(modernize-use-using, performance-enum-size, readability-identifier-naming)

#ifdef __cplusplus
}
#endif

#endif  // LATENTA_LATENTA_H
