// What only C++ can do to the C API, under the sanitizers. tests/python/c_api has the other tests.
#include <algorithm>

#include "latenta/latenta.h"
#include "support.hpp"

namespace latenta::test {
namespace {

latenta_tensor in_c(const TensorView& view) {
  return latenta_dense(view.data, static_cast<latenta_dtype>(view.dtype), view.rank,
                       view.shape.data());
}

class CApi : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_EQ(latenta_context_init(&context, LATENTA_ABI), LATENTA_OK);
    ASSERT_EQ(latenta_project_args_init(&args, LATENTA_ABI), LATENTA_OK);
    args.x = in_c(x.view());
    args.projection.weight = in_c(weight.view());
    args.out = in_c(out.view());
  }

  const Tensor x = Tensor::random(DType::kFloat32, {2, 1, 1024}, 1);
  const Tensor weight = Tensor::random(DType::kFloat32, {128, 1024}, 2);
  const Tensor out{DType::kFloat32, {2, 1, 128}};
  latenta_project_args args{};
  latenta_context context{};
};

TEST_F(CApi, GivesTheBitsOfCppOnItsCallersThreads) {
  int runs = 0;
  context.threads = 3;
  context.executor_user = &runs;
  context.executor = [](void* user, std::int32_t count, latenta_task task, void* task_data) {
    ++*static_cast<int*>(user);
    on_new_threads(count, [&](int index) { task(task_data, index); });
  };
  ASSERT_EQ(latenta_project_workspace_size(&args, &context, &context.workspace_bytes), LATENTA_OK);
  std::vector<std::byte> workspace(context.workspace_bytes);
  context.workspace = workspace.data();
  ASSERT_EQ(latenta_project(&args, &context), LATENTA_OK) << latenta_last_error();
  EXPECT_GT(runs, 0);

  const Tensor expected(DType::kFloat32, {2, 1, 128});
  run(project, {.x = x.view(), .projection = {weight.view()}, .out = expected.view()});
  EXPECT_TRUE(std::equal(out.view().at(0), out.view().at(2), expected.view().at(0)));
}

TEST_F(CApi, LetsNoExceptionOut) {
  context.allocate = [](void* /*user*/, std::size_t /*bytes*/) -> void* { throw std::bad_alloc(); };
  EXPECT_EQ(latenta_project(&args, &context), LATENTA_ERROR_MEMORY);
  EXPECT_STREQ(latenta_last_error(), "latenta_project: out of memory");

  context.allocate = [](void* /*user*/, std::size_t /*bytes*/) -> void* {
    throw std::runtime_error(std::string(5000, 'x'));
  };
  EXPECT_EQ(latenta_project(&args, &context), LATENTA_ERROR_OTHER);
  EXPECT_TRUE(std::string_view(latenta_last_error()).starts_with("latenta_project: xxx"));
  EXPECT_TRUE(std::isnan(value_at(out.view(), 0)));
}

}  // namespace
}  // namespace latenta::test
