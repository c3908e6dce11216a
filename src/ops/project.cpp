#include "latenta/project.hpp"

#include "ops/checks/projection_check.hpp"
#include "ops/launch.hpp"

namespace latenta {
namespace {

NamedProjection projection_of(const ProjectArgs& args) {
  return {LATENTA_PROJECTION_NAMES("projection"), &args.projection};
}

Check check_shapes(const ProjectArgs& args) {
  const Check check("project", {"x", args.x});
  const Named x{"x", args.x};
  const NamedProjection projection = projection_of(args);
  if (!args.head_rows) {
    check.values(x, {{"T"}, {"H", 1}, {"K"}});
    const Index outputs = projection.check(check, {"N"}, {"K", args.x.shape[2]}, x);
    check.values({"out", args.out}, {{"T", args.x.shape[0]}, {"H", 1}, {"N", outputs}});
    return check;
  }
  check.values(x, {{"T"}, {"H"}, {"K"}});
  const Index heads = args.x.shape[1];
  check.values({"out", args.out}, {{"T", args.x.shape[0]}, {"H", heads}, {"N"}});
  const auto [first, transposed] = *args.head_rows;
  const Dim depth{"K", args.x.shape[2]};
  const Dim width{"N", args.out.shape[2]};
  const Index rows = projection.check(check, {"rows"}, transposed ? width : depth, x);
  const Index used = (transposed ? args.x : args.out).shape[2];
  projection.check_weight_only(check,
                               !transposed && used * heads == rows && used % kPackedColumns == 0);
  check.that(heads > 0 && rows % heads == 0 && first >= 0 && first <= rows / heads - used,
             "projection must have ", used, " rows from ", first, " on for each of ", heads,
             " heads, got ", rows, " in all");
  return check;
}

}  // namespace

void project(const ProjectArgs& args, const Context& context) {
  const Check check = check_shapes(args);
  check.results({{"out", args.out}}, {{"x", args.x}});
  projection_of(args).check_unwritten(check, {{"out", args.out}});
  launch(check, &KernelTable::project, args, context);
}

std::size_t workspace_size(const ProjectArgs& args, const Context& context) {
  return scratch_size(check_shapes(args), &KernelTable::project, args, context);
}

}  // namespace latenta
