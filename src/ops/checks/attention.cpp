#include "ops/checks/attention.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "cuda/backend.hpp"
#include "format/key_set.hpp"
#include "ops/checks/pages.hpp"

namespace latenta {
namespace {

/// The leading axes of keys or values: pages and their rows, or sequences and their places.
struct Extent {
  std::optional<Index> outer{};
  std::optional<Index> inner{};
};

struct PagedSequences {
  TensorView block_table;
  TensorView seq_lens;
  std::optional<TensorView> cu_seqlens_q;
};

class SegmentCheck {
 public:
  SegmentCheck(const Check& check, const AttentionNames& names, const AttentionArgs& args,
               const Segment& segment)
      : check_(check),
        names_(names),
        args_(args),
        segment_(segment),
        addressing_(addressing_of(segment)),
        q_(names.q, args.q),
        tokens_{"T", args.q.shape[0]},
        heads_{"H", args.q.shape[1]} {}

  /// Returns whether the keys or the values are int8.
  bool shapes() {
    addressing();
    masks();
    bias();
    keys();
    const Dim width = values();
    check_.values({"out", args_.out}, {tokens_, heads_, width});
    return has_int8_;
  }

  void memory(HostIndices& host) const {
    const Segment& s = segment_;
    const auto apart = [&](std::initializer_list<Named> inputs) {
      for (const Named& input : inputs) {
        if (input.view == nullptr) continue;
        check_.disjoint({"out", args_.out}, input);
        check_.disjoint({"lse", args_.lse}, input);
        check_.disjoint({"max_logits", args_.max_logits}, input);
      }
    };
    const auto apart_from = [&](const LatentCache& cache, const CacheNames& names) {
      apart({{names.latent, cache.latent}, {names.rope, cache.rope}, {names.scale, cache.scale}});
    };
    if (!s.k) apart_from(s.cache, names_.cache);
    if (s.value_cache) apart_from(*s.value_cache, names_.value_cache);
    apart({{names_.k, s.k},
           {names_.v, s.v},
           {names_.k_rope, s.k_rope},
           {"k_scale", s.k_scale},
           {"v_scale", s.v_scale},
           {"indices", s.indices},
           {"counts", s.counts},
           {"block_table", s.block_table},
           {"seq_lens", s.seq_lens},
           {"cu_seqlens_q", s.cu_seqlens_q},
           {"cu_seqlens_k", s.cu_seqlens_k},
           {"k_lens", s.k_lens},
           {"k_starts", s.k_starts},
           {"visible", s.visible},
           {"first_visible", s.first_visible},
           {"hide", s.hide},
           {"bias", s.bias},
           {"bias_slopes", s.bias_slopes}});
    if (!host.readable()) return;
    if (s.block_table && s.seq_lens) return page_values(host, *s.block_table, *s.seq_lens);
    if (s.indices) return slot_values(host(*s.indices), host(s.counts));
    range_values(host);
  }

 private:
  [[nodiscard]] bool is_ranged() const {
    return addressing_ == Addressing::kPacked || addressing_ == Addressing::kPadded;
  }

  /// Refuses each of `members` that is given.
  void absent(std::initializer_list<Named> members, std::string_view beside) const {
    for (const Named& member : members)
      check_.that(member.view == nullptr, member.name, " must be absent beside ", beside);
  }

  void addressing() {
    const Segment& s = segment_;
    sequences_ = args_.q.shape[0];
    if (s.block_table) {
      check_.that(s.seq_lens.has_value(), "seq_lens must be given with block_table");
      absent({{"counts", s.counts}, {"k_starts", s.k_starts}}, "block_table");
      const PagedSequences paged{*s.block_table, s.seq_lens.value_or(TensorView{}), s.cu_seqlens_q};
      check_sequences(check_, paged, q_);
      sequences_ = paged.seq_lens.shape[0];
    } else if (s.indices) {
      absent({{"seq_lens", s.seq_lens}, {"cu_seqlens_q", s.cu_seqlens_q}, {"k_starts", s.k_starts}},
             "indices");
      check_.indices({"indices", s.indices}, {tokens_, {"k"}});
      check_.indices({"counts", s.counts}, {tokens_});
    } else {
      ranges();
    }
  }

  void ranges() {
    const Segment& s = segment_;
    check_.that(
        s.cu_seqlens_k || s.k_lens,
        "cu_seqlens_k (for packed keys) or k_lens (for padded keys) must be given, got neither");
    check_.that(
        !s.cu_seqlens_k || (!s.k_lens && !s.k_starts),
        "k_lens and k_starts describe padded keys, so cu_seqlens_k must be absent with them");
    absent({{"seq_lens", s.seq_lens}, {"counts", s.counts}}, "packed or padded keys");
    check_.that(!s.nz, "nz must be false with packed or padded keys, which have no pages");
    check_.indices({"cu_seqlens_q", s.cu_seqlens_q}, {{"B+1"}});
    if (s.cu_seqlens_q) sequences_ = s.cu_seqlens_q->shape[0] - 1;
    check_.that(sequences_ >= 0, "cu_seqlens_q must have at least one entry, got none");
    check_.indices({"cu_seqlens_k", s.cu_seqlens_k}, {{"B+1", sequences_ + 1}});
    check_.indices({"k_lens", s.k_lens}, {{"B", sequences_}});
    check_.indices({"k_starts", s.k_starts}, {{"B", sequences_}});
  }

  void masks() const {
    const Segment& s = segment_;
    check_.indices({"visible", s.visible}, {tokens_});
    check_.indices({"first_visible", s.first_visible}, {tokens_});
    check_.that(s.window.value_or(1) >= 1, "window must be at least 1, got ", s.window.value_or(1));
    if (!s.hide) return;
    const bool is_integer = s.hide->dtype == DType::kInt8 || s.hide->dtype == DType::kUInt8;
    check_.codes(is_integer ? s.hide->dtype : DType::kBool, {"hide", s.hide},
                 {{"B or 1"}, {"Lq"}, {"Lk"}});
    check_.that(s.hide->shape[0] == 1 || s.hide->shape[0] == sequences_,
                "hide must have one mask, or one for each of the ", sequences_, " sequences, got ",
                s.hide->shape[0]);
  }

  void bias() const {
    const Segment& s = segment_;
    check_.that(s.bias || !s.bias_slopes, "bias_slopes must be absent without a bias");
    if (!s.bias) return;
    check_.values({"bias", s.bias}, {{"B or 1"}, {"H or 1"}, {"Lq"}, {"Lk"}});
    const auto& shape = s.bias->shape;
    check_.that(shape[0] == 1 || shape[0] == sequences_, "bias must have 1 or ", sequences_,
                " sequences along axis 0, got ", shape[0]);
    check_.that(shape[1] == 1 || shape[1] == args_.q.shape[1], "bias must have 1 or ",
                args_.q.shape[1], " heads along axis 1, got ", shape[1]);
    check_.exactly(DType::kFloat32, {"bias_slopes", s.bias_slopes}, {heads_});
  }

  /// The queries that have a value dtype, if there are any.
  [[nodiscard]] Named valued_queries() const {
    return args_.q_scale ? Named("q_rope", args_.q_rope) : q_;
  }

  /// Checks a tensor that has a head axis, and returns the number of its heads.
  Index tensor(Named named, Dim heads, Dim width, bool takes_codes) {
    const TensorView& view = *named.view;
    const auto rows = [&](Shape shape) {
      const Named like = valued_queries();
      if (takes_codes && is_quantised(view.dtype)) return check_.codes(view.dtype, named, shape);
      if (like.view == nullptr || like.view->dtype == DType::kFloat32)
        return check_.values(named, shape);
      check_.values(named, shape, like);
    };
    has_int8_ = has_int8_ || view.dtype == DType::kInt8;
    if (addressing_ == Addressing::kPacked) {
      rows({{"Tk", extent_.inner}, heads, width});
      extent_.inner = view.shape[0];
    } else if (addressing_ == Addressing::kPadded) {
      rows({{"B", sequences_}, heads, {"S", extent_.inner}, width});
      extent_.inner = view.shape[2];
    } else {
      rows({{"pages", extent_.outer}, {"page_size", extent_.inner}, heads, width});
      check_.that(view.shape[1] > 0, named.name, " must have a page size of at least 1, got 0");
      extent_ = {view.shape[0], view.shape[1]};
      fits_gpu(named.name, segment_.indices ? view.shape[0] * view.shape[1] : 0);
    }
    if (segment_.nz) check_.strips(named);
    return view.shape[is_ranged() ? 1 : 2];
  }

  void scale(Named scale, Named codes) const {
    const TensorView& rows = *codes.view;
    const bool needed = is_quantised(rows.dtype);
    check_.that(needed == (scale.view != nullptr), scale.name, " must be ",
                needed ? "given" : "left out", " with a ", codes.name, " of ", name_of(rows.dtype));
    if (scale.view == nullptr) return;
    const TensorView& view = *scale.view;
    // A vector of scales could be meant for the heads as well as for the groups.
    check_.that(view.rank >= 0 && view.rank <= rows.rank && (view.rank != 1 || view.shape[0] == 1),
                scale.name, " must be one number, or have 2 to ", rows.rank,
                " axes of which the last counts groups, got ", view.rank, " axes");
    TensorView flat = view;
    flat.rank = 1;
    flat.shape[0] = view.size();
    check_.exactly(DType::kFloat32, {scale.name, flat}, {{"size"}});
    for (int axis = 0; axis < view.rank; ++axis) {
      const Index size = view.shape[axis];
      const Index full = rows.shape[rows.rank - view.rank + axis];
      if (axis + 1 < view.rank) {
        check_.that(size == 1 || size == full, scale.name, " must have 1 or ", full,
                    " entries along axis ", axis, ", like ", codes.name, ", got ", size);
      } else {
        check_.that(size > 0 && full % size == 0, scale.name, " must have groups that split ", full,
                    " channels evenly, got ", size);
      }
    }
  }

  /// GPU kernels count slots in 32 bits.
  void fits_gpu(std::string_view name, Index slots) const {
    check_.that(check_.lead().device != Device::kCuda || slots <= cuda::kMaxCount, name,
                " must have at most 2^30 slots on a GPU, got ", slots);
  }

  CacheShape cache(const LatentCache& given, const CacheNames& names) {
    const Cache cache = check_.cache(given, names);
    if (valued_queries().view != nullptr)
      check_.activations(valued_queries(), {tokens_, heads_, {"D"}}, cache);
    has_int8_ = has_int8_ || cache.has_integer_latent();
    if (!segment_.block_table) fits_gpu(names.cache, cache.slots());
    Extent own{cache.pages, cache.page_size};
    if (is_ranged()) {
      const Index shares = segment_.k_lens ? std::max<Index>(sequences_, 1) : 1;
      check_.that(cache.slots() % shares == 0, names.cache, " must have as many slots for each of ",
                  shares, " sequences, got ", cache.slots(), " in all");
      own = {std::nullopt, cache.slots() / shares};
    }
    check_.that(!extent_.inner || (own.outer == extent_.outer && own.inner == extent_.inner),
                names.cache, " must have the keys' ", is_ranged() ? "number of slots" : "pages",
                ", got ", cache.pages, " pages of ", cache.page_size);
    extent_ = own;
    return cache;
  }

  void keys() {
    const Segment& s = segment_;
    const Index rope_dim = args_.q_rope ? args_.q_rope->shape[2] : 0;
    if (!s.k) return keys_in_cache(rope_dim);
    check_.that(s.cache.latent.rank == 0, names_.k, " must be absent beside ", names_.cache.cache);
    kv_heads_ = tensor({names_.k, s.k}, {"Hkv"}, {"Dk", args_.q.shape[2]}, true);
    scale({"k_scale", s.k_scale}, {names_.k, s.k});
    shares_heads(names_.k);
    check_.that(s.k_rope ? args_.q_rope.has_value() : rope_dim == 0, "q_rope and ", names_.k_rope,
                " must come together, got only ", s.k_rope ? names_.k_rope : "q_rope");
    if (!s.k_rope) return;
    const Index own = tensor({names_.k_rope, s.k_rope}, {"Hkv or 1"}, {"R", rope_dim}, false);
    check_.that(own == kv_heads_ || own == 1, names_.k_rope, " must have one head or ", names_.k,
                "'s ", kv_heads_, ", got ", own);
  }

  void keys_in_cache(Index rope_dim) {
    const Segment& s = segment_;
    const std::string_view name = names_.cache.cache;
    absent({{names_.k_rope, s.k_rope}, {"k_scale", s.k_scale}}, name);
    const CacheShape shape = cache(s.cache, names_.cache);
    kv_heads_ = heads_in_cache(args_, s);
    if (s.v || s.value_cache) {
      check_.that(shape.latent_dim == kv_heads_ * args_.q.shape[2], name,
                  " must have rows of whole heads of ", names_.q, "'s ", args_.q.shape[2],
                  " channels, got ", shape.latent_dim);
    } else if (args_.q_scale) {
      check_.codes(DType::kInt8, q_, {tokens_, heads_, {"C", shape.latent_dim}});
    } else {
      check_.values(q_, {tokens_, heads_, {"C", shape.latent_dim}});
    }
    shares_heads(name);
    check_.that(args_.q_rope || shape.rope_dim == 0, "q_rope must be given, as ", name, " has ",
                shape.rope_dim, " rope channels");
    if (kv_heads_ * rope_dim != shape.rope_dim)
      check_.values({"q_rope", args_.q_rope}, {tokens_, heads_, {"R", shape.rope_dim}});
    starts_heads_on_bytes(s.cache, name);
  }

  /// Returns the width of a value.
  Dim values() {
    const Segment& s = segment_;
    if (s.v) {
      check_.that(!s.value_cache, names_.v, " must be absent beside ", names_.value_cache.cache);
      tensor({names_.v, s.v}, {"Hkv", kv_heads_}, {"Dv"}, true);
      scale({"v_scale", s.v_scale}, {names_.v, s.v});
      return {"Dv", s.v->shape[s.v->rank - 1]};
    }
    check_.that(!s.v_scale, "v_scale must be absent without a tensor of values");
    check_.that(!s.nz || s.k, "nz must be false without a tensor of keys or values");
    if (!s.value_cache) return {"C", args_.q.shape[2]};
    const std::string_view name = names_.value_cache.cache;
    const Index width = cache(*s.value_cache, names_.value_cache).latent_dim;
    check_.that(kv_heads_ > 0 && width % kv_heads_ == 0, name, " must have rows of the keys' ",
                kv_heads_, " heads, got ", width, " channels");
    starts_heads_on_bytes(*s.value_cache, name);
    return {"Dv", width / kv_heads_};
  }

  void shares_heads(std::string_view keys) const {
    const Index heads = args_.q.shape[1];
    check_.that(kv_heads_ > 0 ? heads % kv_heads_ == 0 : heads == 0, keys,
                " must have a number of heads that divides ", names_.q, "'s ", heads, ", got ",
                kv_heads_);
  }

  /// Two float4 codes share a byte, so they must belong to the same head.
  void starts_heads_on_bytes(const LatentCache& cache, std::string_view name) const {
    if (kv_heads_ == 1) return;
    const Cache rows(cache);
    const Index rope_dim = rope_queries(args_).shape[2];
    std::array<Index, 2> first{};  // Channels of the latent and the rope in earlier parts
    for (const Part& part : rows.format) {
      const bool is_rope = part.role == Role::kRope;
      const Index head = is_rope ? rope_dim : rows.latent_dim / kv_heads_;
      Index& start = first.at(is_rope ? 1 : 0);
      check_.that(part.storage != DType::kFloat4E2M1 || (head % 2 == 0 && start % 2 == 0), name,
                  " must have float4_e2m1 parts that start at even channels, and heads of an even "
                  "width, got ",
                  start, " and ", head);
      start += part.width;
    }
  }

  // Index values.

  /// Returns a view whose first two axes are the keys' pages and rows.
  [[nodiscard]] const TensorView& pages() const {
    return segment_.k ? *segment_.k : segment_.cache.latent;
  }

  void masks_cover(Index b, Index queries, Index keys) const {
    for (const Named& mask : {Named("hide", segment_.hide), Named("bias", segment_.bias)}) {
      if (mask.view == nullptr || queries == 0) continue;
      const Index rows = mask.view->shape[mask.view->rank - 2];
      const Index columns = mask.view->shape[mask.view->rank - 1];
      check_.that(queries <= rows && keys <= columns, mask.name, " must cover the ", queries,
                  " queries and ", keys, " keys of sequence ", b, ", got ", rows, " and ", columns);
    }
  }

  void page_values(HostIndices& host, const TensorView& table, const TensorView& lengths) const {
    // Pages that come wholly before every query's window may have been given away.
    const auto first_key = [&s = segment_](Index tokens, Index length) -> Index {
      if (!s.window || s.visible) return 0;
      return std::max<Index>(length - (s.causal ? tokens - 1 : 0) - std::min(*s.window, length), 0);
    };
    const PagedSequences read =
        check_pages(check_, host, PagedSequences{table, lengths, segment_.cu_seqlens_q}, q_,
                    pages(), first_key);
    for (Index b = 0; (segment_.hide || segment_.bias) && b < lengths.shape[0]; ++b)
      masks_cover(b, tokens_of(read.cu_seqlens_q, b).size(), index_at(read.seq_lens, b));
  }

  void slot_values(const TensorView& indices, const std::optional<TensorView>& counts) const {
    const Index slots = pages().shape[0] * pages().shape[1];
    check_.lengths({"counts", counts}, indices.shape[1]);
    for (Index t = 0; t < indices.shape[0]; ++t) {
      const Index count = counts ? index_at(*counts, t) : indices.shape[1];
      masks_cover(t, 1, count);
      for (Index i = 0; i < count; ++i) {
        const Index slot = index_at(indices, t, i);
        check_.that(slot < slots, "indices[", t, ", ", i, "] must be below the cache's ", slots,
                    " slots, got ", slot);
      }
    }
  }

  void range_values(HostIndices& host) const {
    const Segment& s = segment_;
    const std::optional<TensorView> queries = host(s.cu_seqlens_q);
    const std::optional<TensorView> offsets = host(s.cu_seqlens_k);
    const std::optional<TensorView> lengths = host(s.k_lens);
    const std::optional<TensorView> starts = host(s.k_starts);
    const Index sequences = queries ? queries->shape[0] - 1 : args_.q.shape[0];
    const Index capacity =
        s.k ? s.k->shape[lengths ? 2 : 0]
            : shape_of(s.cache).slots() / (lengths ? std::max<Index>(sequences, 1) : 1);
    check_.cumulative({"cu_seqlens_q", queries}, args_.q.shape[0], names_.q);
    if (offsets) {
      // A cache comes in whole pages, so packed keys need not fill it.
      const Index end = std::min(index_at(*offsets, sequences), capacity);
      check_.cumulative({"cu_seqlens_k", offsets}, !s.k || s.value_cache ? end : capacity,
                        names_.k);
    }
    for (Index b = 0; b < sequences; ++b) {
      const Index start = starts ? index_at(*starts, b) : 0;
      check_.that(start >= 0 && start <= capacity, "k_starts[", b, "] must be in [0, ", capacity,
                  "], got ", start);
      const Index length = lengths ? index_at(*lengths, b) : tokens_of(offsets, b).size();
      check_.that(length >= 0 && length <= capacity - start, "k_lens[", b, "] must be in [0, ",
                  capacity - start, "], got ", length);
      masks_cover(b, tokens_of(queries, b).size(), length);
    }
  }

  const Check& check_;
  const AttentionNames& names_;
  const AttentionArgs& args_;
  const Segment& segment_;
  Addressing addressing_;
  Named q_;
  Dim tokens_;
  Dim heads_;
  // `shapes` finds these as it goes.
  Index sequences_ = 0;
  Index kv_heads_ = 0;
  Extent extent_;
  bool has_int8_ = false;
};

/// Calls `body(SegmentCheck)` for each segment. Errors name it as the caller counts it.
template <typename Body>
void for_each_segment(const Check& check, const AttentionNames& names, const AttentionArgs& args,
                      const Body& body) {
  if (names.is_wrapper) body(SegmentCheck(check, names, args, args.segments[0]));
  const AttentionNames plain{.q = names.q};
  const std::span listed = args.segments.subspan(names.is_wrapper ? 1 : 0);
  for (std::size_t i = 0; i < listed.size(); ++i) {
    const Segment& s = listed[i];
    const std::array ways{&s.indices, &s.block_table, &s.cu_seqlens_k, &s.k_lens};
    check.that(std::ranges::count_if(ways, [](const auto* way) { return way->has_value(); }) == 1,
               "segments[", i, "] must have either indices, a block_table, cu_seqlens_k or k_lens");
    try {
      body(SegmentCheck(check, plain, args, s));
    } catch (const Error& error) {
      const std::string_view text = std::string_view(error.what()).substr(check.op().size() + 2);
      throw Error(error.kind(), message(check.op(), ": in segments[", i, "], ", text));
    }
  }
}

}  // namespace

Check check_attention(const AttentionNames& names, const AttentionArgs& args) {
  const Named q{names.q, args.q};
  const Check check(names.op, q);
  check.that(!args.segments.empty(), "segments must hold at least one segment, got none");
  check.that(args.q_scale || args.q.dtype != DType::kInt8, "q_scale must be given with a ", q.name,
             " of int8");
  if (args.q_scale) {
    check.codes(DType::kInt8, q, {{"T"}, {"H"}, {"Dk"}});
  } else {
    check.values(q, {{"T"}, {"H"}, {"Dk"}});
  }
  check.attention_rows(q);
  const Dim tokens{"T", args.q.shape[0]};
  const Dim heads{"H", args.q.shape[1]};
  const Named q_rope{"q_rope", args.q_rope};
  check.values(q_rope, {tokens, heads, {"R"}}, args.q_scale ? q_rope : q);
  check.exactly(DType::kFloat32, {"q_scale", args.q_scale}, {tokens, heads});
  bool has_int8 = false;
  for_each_segment(check, names, args, [&](SegmentCheck each) { has_int8 |= each.shapes(); });
  const Segment& first = args.segments[0];
  const DType stored = (first.k ? *first.k : first.cache.latent).dtype;
  check.that(has_int8 || !args.integer_products, "integer_products needs an int8 cache, got ",
             stored == DType::kUInt8 ? "one of parts" : name_of(stored));
  check.finite("scale", args.scale);
  const float softcap = args.softcap.value_or(1);
  check.that(std::isnormal(softcap) && softcap > 0,
             "softcap must be positive and finite, or absent, got ", softcap);
  check.exactly(DType::kFloat32, {"sink", args.sink}, {heads});
  check.exactly(DType::kFloat32, {"lse", args.lse}, {tokens, heads});
  check.exactly(DType::kFloat32, {"max_logits", args.max_logits}, {tokens, heads});
  return check;
}

void check_attention_memory(const Check& check, const AttentionNames& names,
                            const AttentionArgs& args, const Context& context) {
  check.results(
      {{"out", args.out}, {"lse", args.lse}, {"max_logits", args.max_logits}},
      {{names.q, args.q}, {"q_rope", args.q_rope}, {"q_scale", args.q_scale}, {"sink", args.sink}});
  HostIndices host(check, context);
  for_each_segment(check, names, args, [&](const SegmentCheck& each) { each.memory(host); });
}

}  // namespace latenta
