#include "api/overlap.h"
#include "api/tierless.h"
#include "ops/cache/kernels.h"
#include "ops/cache/usage.h"

namespace fatattn {
namespace {

// `first` and `end` bracket the axes that number the rows.
MergeProblem::Array array_of(const Tensor& tensor, int first, int end) {
  MergeProblem::Array array{tensor.data(), first ? tensor.stride(0) : 0, {}};
  for (int axis = first; axis < end; ++axis) array.strides[end - 1 - axis] = tensor.stride(axis);
  return array;
}

MergeProblem read_merge(const fatattn_merge_args& args, Purpose purpose) {
  if (args.count < 1 || args.count > FATATTN_MAX_MERGE_STACKS) {
    bad_value("merge was given ", args.count, " stacks of parts; it takes from 1 to ",
              FATATTN_MAX_MERGE_STACKS);
  }
  if (!args.outs || !args.lses) bad_value("outs and lses cannot be null");
  const Tensor first("outs", args.outs[0], purpose);
  const int rank = first.required().expect_float().rank(), row_axes = rank - 2;
  if (row_axes < 0 || row_axes > kMergeRowAxes || first.size(-1) == 0) {
    bad_value("outs, stacked, has shape ", first.shape_text(),
              "; it must be [parts, ..., Dv], with up to three axes between");
  }
  int64_t shape[FATATTN_MAX_RANK];
  for (int axis = 0; axis < rank; ++axis) shape[axis] = first.size(axis);

  MergeProblem problem{};
  problem.type = first.type();
  problem.channels = first.size(-1);
  problem.stack_count = int32_t(args.count);
  for (int axis = 0; axis < kMergeRowAxes; ++axis) {
    problem.extents[axis] = axis < row_axes ? first.size(-2 - axis) : 1;
  }
  for (int index = 0; index < args.count; ++index) {
    const Tensor outs("outs", args.outs[index], purpose), lses("lses", args.lses[index], purpose);
    outs.required().expect_type(first.type(), ", like the first part");
    shape[0] = outs.rank() ? outs.size(0) : 1;
    outs.expect_shape(shape, rank, "stacked, every part has the same shape");
    lses.required().expect_type(Type::kF32);
    lses.expect_shape(shape, rank - 1, "stacked, that of outs without the last axis");
    problem.stacks[index] = {array_of(outs, 1, rank - 1), array_of(lses, 1, rank - 1), shape[0],
                             outs.stride(-1)};
  }

  const Tensor out("out", args.out, purpose), lse("lse", args.lse, purpose);
  if (purpose == Purpose::kRun) out.required();
  if (out) {
    out.expect_type(first.type(), ", like the parts");
    out.expect_shape(shape + 1, rank - 1, "the shape of one part").expect_writable();
    problem.result.out = array_of(out, 0, row_axes);
    problem.result.channel_stride = out.stride(-1);
  }
  if (lse) {
    lse.expect_type(Type::kF32);
    lse.expect_shape(shape + 1, row_axes, "out's shape without its last axis").expect_writable();
    problem.result.lse = array_of(lse, 0, row_axes);
  }
  return problem;
}

// A thread reads all parts of an element before it writes it, so `out` may be one of them.
void check_overlaps(const fatattn_merge_args& args) {
  const Named out{"out", args.out}, lse{"lse", args.lse};
  expect_apart({out, lse}, {});
  for (int index = 0; index < args.count; ++index) {
    const Named outs{"outs", args.outs[index]};
    if (!is_entry_of(args.out, outs.array)) expect_apart(out, outs);
    expect_apart(lse, outs);
    for (const Named& result : {out, lse}) expect_apart(result, {"lses", args.lses[index]});
  }
}

}  // namespace
}  // namespace fatattn

using namespace fatattn;

fatattn_status fatattn_merge_query(const fatattn_merge_args* given, fatattn_plan* plan) {
  return guarded([&] {
    const auto args = read_sized(given, "args");
    const MergeProblem problem = read_merge(args, Purpose::kQuery);
    report_tierless({args.call, Purpose::kQuery}, kMergeCpu, problem, plan);
  });
}

fatattn_status fatattn_merge(const fatattn_merge_args* given) {
  return guarded([&] {
    const auto args = read_sized(given, "args");
    const MergeProblem problem = read_merge(args, Purpose::kRun);
    check_overlaps(args);
    run_tierless({args.call, Purpose::kRun}, Operation::kMerge, kMergeCpu, problem);
  });
}
