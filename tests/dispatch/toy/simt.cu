// One block for each row of the result, and one thread for each of its channels.
#include "fatkernels/ptx/variants.h"
#include "ops/attention/problem.h"

namespace fatattn::kernels {

__global__ void toy(const AttentionProblem problem) {
  const auto request = problem.request(int64_t{blockIdx.z});
  const int64_t query = blockIdx.x;
  const int head = blockIdx.y, kv_head = head / problem.group;
  const char* q = problem.q.at(request.index, query, head);
  float top = kLowestFloat, total = 0, sum = 0;
  for (int64_t key = 0; key < request.keys; ++key) {
    const char* k = problem.k.at(request.index, key, kv_head);
    float score = 0;
    for (int channel = 0; channel < problem.dim(); ++channel)
      score += problem.scale * problem.q.read(q, channel) * problem.k.read(k, channel);
    const float kept = expf(fminf(top - score, 0)), weight = expf(fminf(score - top, 0));
    top = fmaxf(top, score);
    total = total * kept + weight;
    sum = sum * kept +
          weight * problem.v.read(problem.v.at(request.index, key, kv_head), threadIdx.x);
  }
  problem.out.write(problem.out.at(request.index, query, head), threadIdx.x,
                    total ? sum / total : 0);
}

FK_GROUP(toy_simt) { return listed_variants<toy>(); }

}  // namespace fatattn::kernels
