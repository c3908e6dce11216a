#include <cstring>

#include "cpu/threads/parallel.hpp"
#include "latenta/project.hpp"
#include "ops/checks/projection_check.hpp"
#include "ops/launch.hpp"

namespace latenta {
namespace {

template <Index kSize, Index kRun>
void pack_panel(const TensorView& weight, Index first, std::byte* target) {
  const std::byte* origin = weight.at(first);
  const Index inputs = weight.shape[1];
  const Index down = weight.strides[0] * kSize;
  const Index along = weight.strides[1] * kSize;
  for (Index k = 0; k < inputs; k += kRun) {
    for (Index n = 0; n < kPackedColumns; ++n) {
      for (Index i = 0; i < kRun; ++i, target += kSize)
        std::memcpy(target, origin + n * down + (k + i) * along, kSize);
    }
  }
}

auto packer_of(DType dtype) {
  if (size_of(dtype) == 4) return pack_panel<4, 1>;
  if (size_of(dtype) == 2) return packed_run(dtype) == 2 ? pack_panel<2, 2> : pack_panel<2, 1>;
  return packed_run(dtype) == 2 ? pack_panel<1, 2> : pack_panel<1, 4>;
}

}  // namespace

void pack_weight(const TensorView& weight, const TensorView& packed, const Context& context) {
  const Check check("pack_weight", {"weight", weight});
  check.matrix({"weight", weight}, {{"outputs"}, {"inputs"}}, {"weight", weight});
  check.matrix({"packed", packed}, {{"outputs", weight.shape[0]}, {"inputs", weight.shape[1]}},
               {"weight", weight});
  check_packed(check, {"packed", packed});
  check.disjoint({"packed", packed}, {"weight", weight});
  if (context.check_only) return;
  const auto executing = cpu::use_executor_of(context);
  cpu::parallel_for(weight.shape[0] / kPackedColumns, launch_of(check, context).threads,
                    [&](Index panel, int /*thread*/) {
                      const Index first = panel * kPackedColumns;
                      packer_of(weight.dtype)(weight, first, packed.at(first));
                    });
}

}  // namespace latenta
