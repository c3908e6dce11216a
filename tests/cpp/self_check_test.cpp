#include "samples/self_check.hpp"

#include <functional>
#include <iostream>

#include "../emulation/x86/faults.hpp"
#include "core/instruction_sets.hpp"
#include "support.hpp"

namespace latenta::test {
namespace {

TEST(SelfCheck, EverySetThatCanRunPassesIt) {
  for (const Candidate& set : candidates()) {
    EXPECT_TRUE(!set.supported() || kernels_agree(*set.table, portable_kernels()))
        << set.table->name;
  }
  std::cout << "By default: " << first_trusted(candidates()).name << '\n';
}

/// The portable kernel, with the last of its results a little off.
template <typename Args, const Kernel<Args>* KernelTable::* kEntry>
KernelTable spoiled() {
  static const Kernel<Args> kernel{[](const Args& args, const Launch& launch) {
                                     (portable_kernels().*kEntry)->run(args, launch);
                                     if (args.out.dtype != DType::kFloat32) return;
                                     std::byte* last = args.out.at(0) + 4 * (args.out.size() - 1);
                                     write(last, read<float>(last) * 1.01F + 0.01F);
                                   },
                                   (portable_kernels().*kEntry)->workspace_size};
  KernelTable table = portable_kernels();
  table.*kEntry = &kernel;
  return table;
}

TEST(SelfCheck, ASetThatHasNotRunOnHardwareIsChosenOnlyIfItPasses) {
  const auto yes = [] { return true; };
  const auto is_chosen = [&](const KernelTable& table) {
    const std::array sets{Candidate{&table, "", yes, false}, candidates().back()};
    return &first_trusted(sets) == &table;
  };
  EXPECT_TRUE(is_chosen(KernelTable(portable_kernels())));
  EXPECT_FALSE(is_chosen(spoiled<AttentionCall, &KernelTable::attention>()));
  EXPECT_FALSE(is_chosen(spoiled<BmmTransposeArgs, &KernelTable::bmm_transpose>()));
  EXPECT_FALSE(is_chosen(spoiled<ProjectArgs, &KernelTable::project>()));
}

#ifdef LATENTA_AMX_IS_MODELLED
/// Whether the self-check notices tiles that are broken only in the calls that `is_meant` picks.
template <typename Args, const Kernel<Args>* KernelTable::* kEntry>
bool notices_broken_tiles(std::function<bool(const Args&)> is_meant) {
  static const Kernel<Args>* amx = nullptr;
  static std::function<bool(const Args&)> meant;
  KernelTable table = portable_kernels();
  amx = candidates().front().table->*kEntry;
  meant = std::move(is_meant);
  const Kernel<Args> broken{[](const Args& args, const Launch& launch) {
                              model::tiles_are_broken = meant(args);
                              amx->run(args, launch);
                              model::tiles_are_broken = false;
                            },
                            amx->workspace_size};
  table.*kEntry = &broken;
  return !kernels_agree(table, portable_kernels());
}

#define EXPECT_NOTICED(Args, entry, condition)                  \
  EXPECT_TRUE((notices_broken_tiles<Args, &KernelTable::entry>( \
      [&]([[maybe_unused]] const Args& args) { return (condition); })))

TEST(SelfCheck, NoticesBrokenTilesOnEveryPathThatUsesThem) {
  using enum DType;
  for (const DType dtype : {kBFloat16, kFloat8E4M3, kInt8}) {
    SCOPED_TRACE(name_of(dtype));
    for (const bool packed : {false, true}) {
      EXPECT_NOTICED(ProjectArgs, project,
                     args.projection.weight.dtype == dtype && args.projection.packed == packed);
    }
    EXPECT_NOTICED(IndexScoresArgs, index_scores, args.key_cache.latent.dtype == dtype);
    EXPECT_NOTICED(AttentionCall, attention,
                   args.segments[0].cache.latent.dtype == dtype && !args.integer_products);
  }
  EXPECT_NOTICED(AttentionCall, attention, args.integer_products);
  EXPECT_NOTICED(AttentionCall, attention, args.round_probabilities);
  EXPECT_NOTICED(AttentionCall, attention, args.segments[0].indices.has_value());
  EXPECT_NOTICED(AttentionCall, attention, args.segments[0].cu_seqlens_k.has_value());
  for (const DType dtype : {kBFloat16, kFloat8E4M3}) {
    EXPECT_NOTICED(
        AttentionCall, attention,
        args.segments[0].block_table && args.segments[0].k && args.segments[0].k->dtype == dtype);
  }
  EXPECT_NOTICED(BmmTransposeArgs, bmm_transpose, true);
  EXPECT_NOTICED(BmmTransposeFp8Args, bmm_transpose_fp8, true);
  EXPECT_NOTICED(MlaPreprocessArgs, mla_preprocess, true);
}

TEST(SelfCheckDeathTest, ASetThatIsAskedForByNameIsCheckedToo) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // A new process, with no verdict yet
  const auto select = [] {
    model::tiles_are_broken = true;
    try {
      select_isa("amx");
    } catch (const Error& error) {
      std::_Exit(error.kind() == Error::Kind::kWrongKernel && active_isa() != "amx" ? 0 : 1);
    }
  };
  EXPECT_EXIT(select(), testing::ExitedWithCode(0), "the amx kernels disagreed");
}
#endif

}  // namespace
}  // namespace latenta::test
