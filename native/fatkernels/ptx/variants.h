// From a run-time number to the kernel that was compiled for it.
#pragma once

#include <type_traits>
#include <utility>

namespace fk {

template <class KernelOf, int... kIndices>
const void* numbered_kernel(int index, KernelOf kernel_of,
                            std::integer_sequence<int, kIndices...>) {
  const void* const kernels[] = {
      reinterpret_cast<const void*>(kernel_of(std::integral_constant<int, kIndices>()))...};
  return kernels[index];
}

// `kernel_of` takes the number as a std::integral_constant.
template <int kCount, class KernelOf>
const void* numbered_kernel(int index, KernelOf kernel_of) {
  return numbered_kernel(index, kernel_of, std::make_integer_sequence<int, kCount>());
}

}  // namespace fk
