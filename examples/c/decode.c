/* A decode step on the CPU.  cc -std=c99 decode.c $(fatattn config --cflags --libs) -lm */
#include "step.h"

int main(void) {
  static Step step;
  fill(&step, 300);
  fatattn_attention_args args = describe(&step, FATATTN_DEVICE_CPU);

  fatattn_plan plan = {0};
  plan.struct_size = sizeof plan;
  check(fatattn_attention_query(&args, &plan));
  args.call.workspace = malloc(plan.workspace_bytes);
  args.call.workspace_bytes = plan.workspace_bytes;
  check(fatattn_attention(&args));
  free(args.call.workspace);

  const int right = is_right(&step);
  printf("%s: %s\n", plan.kernel, right ? "right" : "WRONG");
  return !right;
}
