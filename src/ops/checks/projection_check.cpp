#include "ops/checks/projection_check.hpp"

#include "core/matmul.hpp"

namespace latenta {
namespace {

template <typename Member>
Named named(std::string_view name, const Projection* projection, Member Projection::* member) {
  return projection == nullptr ? Named(name, std::nullopt) : Named(name, projection->*member);
}

void refuse_any(const Check& check, std::initializer_list<Named> tensors, std::string_view when) {
  for (const Named& tensor : tensors)
    check.that(tensor.view == nullptr, tensor.name, " must be left out ", when, ", got one");
}

}  // namespace

void check_weight(const Check& check, Named weight, Shape shape, Named activations) {
  const DType dtype = weight.view->dtype;
  const bool is_widened = activations.view->dtype == DType::kFloat32 &&
                          (dtype == DType::kBFloat16 || dtype == DType::kFloat16);
  check.matrix(weight, shape, is_widened ? weight : activations);
}

void check_packed(const Check& check, Named weight) {
  const TensorView& view = *weight.view;
  const DType dtype = view.dtype;
  check.that(view.device == Device::kCpu, weight.name, " must be on the CPU to be packed, got ",
             name_of(view.device));
  check.that(is_quantised(dtype) || dtype == DType::kFloat32 || dtype == DType::kBFloat16 ||
                 dtype == DType::kFloat16,
             weight.name, " must hold values or 8-bit codes to be packed, got ", name_of(dtype));
  check.that(view.shape[0] % kPackedColumns == 0 && view.shape[1] % packed_run(dtype) == 0,
             weight.name, " must have multiples of ", kPackedColumns, " outputs and ",
             packed_run(dtype), " inputs to be packed, got ", view.shape[0], " and ",
             view.shape[1]);
  check.that(view.size() == 0 ||
                 (view.strides[0] == view.shape[1] && (view.strides[1] == 1 || view.shape[1] == 1)),
             weight.name, " must be dense to be packed, got strides ", view.strides[0], " and ",
             view.strides[1]);
}

void check_strips(const Check& check, Named weight, int rank) {
  if (weight.view == nullptr || weight.view->rank != rank + 1) return;
  const TensorView& view = *weight.view;
  const Index run = view.shape.at(rank);
  const bool is_nz = run > 1 && view.strides.at(rank) == 1 && view.shape.at(rank - 2) > 1 &&
                     view.strides.at(rank - 2) == run;
  check.that(is_nz && view.device == Device::kCpu, weight.name, " must have ", rank,
             " axes, or be a view of strips in the NZ layout on the CPU, got ", view.rank, " axes");
}

NamedProjection::NamedProjection(const std::array<std::string_view, 6>& names,
                                 const Projection* projection)
    : weight_(named(names[0], projection, &Projection::weight)),
      bias_(named(names[1], projection, &Projection::bias)),
      scale_(named(names[2], projection, &Projection::scale)),
      input_scale_(named(names[3], projection, &Projection::input_scale)),
      input_offset_(named(names[4], projection, &Projection::input_offset)),
      int_bias_(named(names[5], projection, &Projection::int_bias)),
      packed_(projection != nullptr && projection->packed),
      weight_only_(projection != nullptr && projection->weight_only) {}

Index NamedProjection::check(const Check& check, Dim outputs, Dim inputs, Named like) const {
  const TensorView& weight = *weight_.view;
  const bool quantised = is_quantised(weight.dtype);
  check_weight(check, weight_, {outputs, inputs}, quantised ? weight_ : like);
  if (packed_) check_packed(check, weight_);
  outputs.size = weight.shape[0];
  check.values(bias_, {outputs});
  check.that(!quantised || scale_.view != nullptr, scale_.name, " must be given with a weight of ",
             name_of(weight.dtype), ", got none");
  if (weight.dtype == DType::kInt8 && weight_only_) {
    refuse_any(check, {input_scale_, input_offset_, int_bias_}, "with weight_only");
    check.exactly(DType::kFloat32, scale_, {outputs});
  } else if (weight.dtype == DType::kInt8) {
    check.that(weight.shape[1] <= kMaxInt8Inputs, weight_.name, " must have at most ",
               kMaxInt8Inputs, " inputs in int8, got ", weight.shape[1]);
    check.exactly(DType::kFloat32, scale_, {outputs});
    check.exactly(DType::kFloat32, input_scale_, {{"1", 1}});
    check.exactly(DType::kFloat32, input_offset_, {{"1", 1}});
    check.exactly(DType::kInt32, int_bias_, {outputs});
    if (input_scale_.view == nullptr)
      refuse_any(check, {input_offset_, int_bias_}, "without an input_scale");
  } else {
    refuse_any(check, {input_scale_, input_offset_, int_bias_}, "unless the weight is int8");
    if (!quantised) refuse_any(check, {scale_}, "unless the weight is 8-bit");
    if (quantised && scale_.view->rank == 1) {
      check.exactly(DType::kFloat32, scale_, {outputs});
    } else {
      check.exactly(DType::kFloat32, scale_,
                    {{"outputs/128", ceil_div(weight.shape[0], kWeightBlock)},
                     {"inputs/128", ceil_div(weight.shape[1], kWeightBlock)}});
    }
  }
  return weight.shape[0];
}

void NamedProjection::check_weight_only(const Check& check, bool whole_panels) const {
  check.that(bias_.view == nullptr, weight_.name, " must have no bias, got one");
  check.that(!packed_ || (whole_panels && weight_.view->dtype != DType::kInt8), weight_.name,
             " must not be packed where each head takes its own rows");
  refuse_any(check, {input_scale_}, "where each head takes its own rows");
}

void NamedProjection::check_unwritten(const Check& check,
                                      std::initializer_list<Named> results) const {
  for (const Named& input : {weight_, bias_, scale_, input_scale_, input_offset_, int_bias_}) {
    if (input.view == nullptr) continue;
    for (const Named& result : results) check.disjoint(result, input);
  }
}

}  // namespace latenta
