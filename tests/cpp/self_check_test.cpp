#include "core/self_check.hpp"

#include <iostream>

#include "core/instruction_sets.hpp"
#include "support.hpp"

namespace latenta::test {
namespace {

const KernelTable& portable() { return *candidates().back().table; }

TEST(SelfCheck, EverySetThatCanRunPassesIt) {
  for (const Candidate& set : candidates()) {
    EXPECT_TRUE(!set.supported() || kernels_agree(*set.table, portable())) << set.table->name;
  }
  std::cout << "By default: " << first_trusted(candidates()).name << '\n';
}

/// The portable kernel, with the last of its results a little off.
template <typename Args, const Kernel<Args>* KernelTable::* kEntry>
KernelTable spoiled() {
  static const Kernel<Args> kernel{[](const Args& args, const Launch& launch) {
                                     (portable().*kEntry)->run(args, launch);
                                     std::byte* last = args.out.at(0) + 4 * (args.out.size() - 1);
                                     write(last, read<float>(last) * 1.01F + 0.001F);
                                   },
                                   (portable().*kEntry)->workspace_size};
  KernelTable table = portable();
  table.*kEntry = &kernel;
  return table;
}

TEST(SelfCheck, ASetThatHasNotRunOnHardwareIsChosenOnlyIfItPasses) {
  const auto yes = [] { return true; };
  const auto is_chosen = [&](const KernelTable& table) {
    const std::array sets{Candidate{&table, "", yes, false}, candidates().back()};
    return &first_trusted(sets) == &table;
  };
  EXPECT_TRUE(is_chosen(KernelTable(portable())));
  EXPECT_FALSE(is_chosen(spoiled<MlaDecodeArgs, &KernelTable::mla_decode>()));
  EXPECT_FALSE(is_chosen(spoiled<BmmTransposeArgs, &KernelTable::bmm_transpose>()));
  EXPECT_FALSE(is_chosen(spoiled<ProjectArgs, &KernelTable::project>()));
}

}  // namespace
}  // namespace latenta::test
