// What the operators of both kinds of layer share.
#pragma once

#include "fields.hpp"

namespace latenta::bindings {

/// A layer's tensors. A role is kSlots times the number of a tensor's part, plus the place of its
/// member in a Projection.
struct RoledWeights {
  static constexpr Index kSlots = 6;

  [[nodiscard]] Projection projection(Index part) const {
    Projection found;
    const std::array members{&found.bias, &found.scale, &found.input_scale, &found.input_offset,
                             &found.int_bias};
    for (std::size_t i = 0; i < roles.size(); ++i) {
      if (roles[i] / kSlots != part) continue;
      if (const Index slot = roles[i] % kSlots; slot > 0) {
        *members.at(slot - 1) = weights.at(i);
      } else {
        found.weight = weights.at(i);
      }
    }
    notice_packing("a layer", found);
    return found;
  }

  [[nodiscard]] bool has(Index part) const { return std::ranges::count(roles, part * kSlots) > 0; }

  std::vector<TensorView> weights;
  std::vector<Index> roles;
};

#define IN(owner, name, ...) \
  field(#name, [](Call& call) -> auto& { return call.owner.name; } __VA_OPT__(, ) __VA_ARGS__)

/// With `alias`, the first of three letters, the cache is written.
template <typename Call, typename Owner>
void add_cache(Operator<Call>& op, std::string_view prefix, CacheOperands Owner::* cache,
               char alias) {
  const auto add = [&](const char* name, auto CacheOperands::* member, int letter) {
    op.field(
        message(prefix, name), [=](Call& call) -> auto& { return call.*cache.*member; },
        static_cast<char>(alias == 0 || letter < 0 ? 0 : alias + letter));
  };
  add("latent", &CacheOperands::latent, 0);
  add("rope", &CacheOperands::rope, 1);
  add("scale", &CacheOperands::scale, 2);
  add("static_scale", &CacheOperands::static_scale, -1);
  add("entry", &CacheOperands::entry, -1);
}

}  // namespace latenta::bindings
