#include "latenta/bmm_transpose.hpp"

#include "cpu/matmul/weight_strips.hpp"
#include "ops/checks/check.hpp"
#include "ops/checks/projection_check.hpp"
#include "ops/launch.hpp"

namespace latenta {
namespace {

void check_packed_heads(const Check& check, const TensorView& b) {
  check.that(b.rank == 3, "b must have 3 axes to be packed, got ", b.rank);
  const Index size = b.shape[1] * b.shape[2];
  check.that(b.shape[0] <= 1 || b.strides[0] == size,
             "b must be dense to be packed, got a stride of ", b.strides[0], " between heads");
  TensorView head = b;
  head.rank = 2;
  head.shape = {b.shape[2], b.shape[1]};
  head.strides = {b.strides[2], b.strides[1]};
  check_packed(check, {"b", head});
}

Check check_shapes(const BmmTransposeArgs& args) {
  const Check check("bmm_transpose", {"a", args.a});
  const Named a{"a", args.a};
  check.values(a, {{"T"}, {"H"}, {"K"}});
  const Dim heads{"H", args.a.shape[1]};
  check_strips(check, {"b", args.b}, 3);
  const TensorView b = cpu::without_strips(args.b, 3);
  check_weight(check, {"b", b}, {heads, {"K", args.a.shape[2]}, {"N"}}, a);
  if (args.packed) check_packed_heads(check, args.b);
  const Dim columns{"N", b.shape[2]};
  check.values({"bias", args.bias}, {heads, columns});
  check.values({"out", args.out}, {{"T", args.a.shape[0]}, heads, columns});
  return check;
}

Check check_shapes(const BmmTransposeFp8Args& args) {
  const Check check("bmm_transpose_fp8", {"a", args.a});
  check.values({"a", args.a}, {{"T"}, {"H"}, {"K"}});
  const Index heads = args.a.shape[1];
  const Named b{"b", args.b};
  const Shape b_shape = {{"H", heads}, {"K", args.a.shape[2]}, {"N"}};
  const bool is_other = args.b.dtype == DType::kInt8 || args.b.dtype == DType::kFloat8E4M3Fnuz;
  check.exactly(is_other ? args.b.dtype : DType::kFloat8E4M3, b, b_shape);
  check.matrix(b, b_shape, b);
  check.exactly(DType::kFloat32, {"b_scale", args.b_scale}, {{"1 or H"}});
  check.that(args.b_scale.shape[0] == 1 || args.b_scale.shape[0] == heads,
             "b_scale must have one value, or one for each of the ", heads, " heads, got ",
             args.b_scale.shape[0]);
  check.that(args.group_size > 0, "group_size must be at least 1, got ", args.group_size);
  check.values({"bias", args.bias}, {{"H", heads}, {"N", args.b.shape[2]}});
  check.values({"out", args.out}, {{"T", args.a.shape[0]}, {"H", heads}, {"N", args.b.shape[2]}});
  return check;
}

}  // namespace

void bmm_transpose(const BmmTransposeArgs& args, const Context& context) {
  const Check check = check_shapes(args);
  check.results({{"out", args.out}}, {{"a", args.a}, {"b", args.b}, {"bias", args.bias}});
  launch(check, &KernelTable::bmm_transpose, args, context);
}

std::size_t workspace_size(const BmmTransposeArgs& args, const Context& context) {
  return scratch_size(check_shapes(args), &KernelTable::bmm_transpose, args, context);
}

void bmm_transpose_fp8(const BmmTransposeFp8Args& args, const Context& context) {
  const Check check = check_shapes(args);
  check.results({{"out", args.out}},
                {{"a", args.a}, {"b", args.b}, {"b_scale", args.b_scale}, {"bias", args.bias}});
  launch(check, &KernelTable::bmm_transpose_fp8, args, context);
}

std::size_t workspace_size(const BmmTransposeFp8Args& args, const Context& context) {
  return scratch_size(check_shapes(args), &KernelTable::bmm_transpose_fp8, args, context);
}

}  // namespace latenta
