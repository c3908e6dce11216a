#include <algorithm>

#include "core/index.hpp"
#include "core/message.hpp"
#include "format/cache.hpp"
#include "latenta/error.hpp"
#include "latenta/layer.hpp"

namespace latenta {
namespace {

/// New tokens up to which sparse sequences are scored together. A longer one is scored in chunks.
constexpr Index kFewTokens = 8;

/// Of one sequence, so that no sum of lengths and no size overflows.
constexpr Index kMostTokens = Index{1} << 40;

/// Counts multiply-adds for one head; the rope channels cost the same either way.
Path path_for(const LayerShape& shape, Index length, Index tokens, bool causal) {
  if (shape.top_k && length > *shape.top_k) return Path::kSparse;
  const auto keys = static_cast<double>(length);
  const auto queries = static_cast<double>(tokens);
  const auto latent = static_cast<double>(shape.latent_dim);
  const auto head = static_cast<double>(shape.nope_dim + shape.value_dim);
  const double pairs = queries * keys - (causal ? queries * (queries - 1) / 2 : 0);
  const double absorbed = queries * latent * head + pairs * 2 * latent;
  const double expanded = keys * latent * head + pairs * head;
  const bool lacks_keys = causal ? tokens > length : length == 0;  // As an engine's padding does
  if (tokens <= 1 || lacks_keys || absorbed <= expanded) return Path::kAbsorbed;
  return causal && tokens == length ? Path::kFresh : Path::kContinued;
}

template <typename... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) throw Error(Error::Kind::kValue, message("plan: ", parts...));
}

}  // namespace

LayerShape shape_of(const Layer& layer) {
  const MlaWeights& weights = layer.weights.attention;
  require(weights.heads >= 1, "heads must be at least 1, got ", weights.heads);
  const Index gates = layer.weights.gated_queries ? layer.weights.out.weight.shape[1] : 0;
  const CacheShape cache = shape_of(layer.cache);
  const Index nope = (weights.q_up.weight.shape[0] - gates) / weights.heads - cache.rope_dim;
  return {.latent_dim = cache.latent_dim,
          .nope_dim = nope,
          .value_dim = weights.kv_up.weight.shape[0] / weights.heads - nope,
          .top_k = layer.weights.top_k};
}

std::vector<Route> plan(const LayerShape& shape, std::span<const Index> lengths,
                        std::span<const Index> new_tokens, bool causal) {
  require(new_tokens.size() == lengths.size(), "new_tokens must have ", lengths.size(),
          " entries like lengths, got ", new_tokens.size());
  std::vector<Route> routes;
  bool may_join = false;
  for (Index b = 0, token = 0; b < std::ssize(lengths); token += new_tokens[b++]) {
    const Index length = lengths[b];
    const Index tokens = new_tokens[b];
    require(length >= 0 && tokens >= 0, "new_tokens[", b, "] and lengths[", b,
            "] must not be negative, got ", tokens, " and ", length);
    require(std::max(length, tokens) < kMostTokens, "new_tokens[", b, "] and lengths[", b,
            "] must be below 2^40, got ", tokens, " and ", length);
    if (tokens == 0) {
      may_join = false;
      continue;
    }
    const Path path = path_for(shape, length, tokens, causal);
    const bool alone = path == Path::kContinued || (path == Path::kSparse && tokens > kFewTokens);
    if (alone || !may_join || routes.back().path != path)
      routes.push_back({.path = path, .first_sequence = b, .first_token = token});
    Route& route = routes.back();
    ++route.sequences;
    route.tokens += tokens;
    route.longest = std::max(route.longest, length);
    may_join = !alone;
  }
  return routes;
}

std::vector<Route> plan_decode(const LayerShape& shape, Index sequences, Index tokens,
                               Index longest) {
  require(std::min({sequences, tokens, longest}) >= 0,
          "sequences, tokens and longest must not be negative");
  require(longest < kMostTokens, "longest must be below 2^40, got ", longest);
  const bool sparse = shape.top_k && longest > *shape.top_k;
  return {{.path = sparse ? Path::kSparse : Path::kAbsorbed,
           .sequences = sequences,
           .tokens = tokens,
           .longest = longest}};
}

}  // namespace latenta
