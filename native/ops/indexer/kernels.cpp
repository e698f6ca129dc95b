// The kernels of select_keys, best first.
#include "ops/indexer/kernels.h"

namespace fatattn {

constexpr const IndexerKernel* kIndexerKernels[] = {
    FK_KERNEL(IndexerKernel, kIndexerWgmma),
    FK_KERNEL(IndexerKernel, kIndexerMma),
    FK_KERNEL(IndexerKernel, kIndexerSimt),
};

constexpr KernelList<IndexerKernel> kIndexerList{
    .operation = "select_keys",
    .kernels = kIndexerKernels,
    .broadest = FK_KERNEL(IndexerKernel, kIndexerMma),
};

const KernelList<IndexerKernel>& kernels_for(const IndexerProblem&) { return kIndexerList; }

}  // namespace fatattn
