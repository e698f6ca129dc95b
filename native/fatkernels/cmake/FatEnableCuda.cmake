#[[
fat_enable_cuda([MINIMUM_VERSION <of the toolkit>])

Resolves CUDA_ARCHS, a CMake variable or else an environment variable, into FAT_TARGETS. Unless it
is `none`, it enables the CUDA language. Call it from the top-level CMakeLists.txt, after project().
]]
macro(fat_enable_cuda)
  _fat_resolve_targets(${ARGN})
  if(FAT_TARGETS)
    enable_language(CUDA)
  endif()
endmacro()

function(_fat_resolve_targets)
  cmake_parse_arguments(PARSE_ARGV 0 arg "" MINIMUM_VERSION "")
  # The environment is read on every configure, so that a reused build folder follows it.
  set(request "${CUDA_ARCHS}")
  if(request STREQUAL "")
    set(request "$ENV{CUDA_ARCHS}")
  endif()
  string(TOLOWER "${request}" lower)
  if(lower MATCHES "^[;, \t\r\n\"']*none[;, \t\r\n\"']*$")
    set(FAT_TARGETS "" PARENT_SCOPE)
    return()
  endif()

  fat_find_nvcc(compiler supported ${arg_MINIMUM_VERSION})
  set(FAT_LACKS_FAMILIES "${FAT_LACKS_FAMILIES}" PARENT_SCOPE)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE listing RESULT_VARIABLE status ERROR_QUIET TIMEOUT 30)
  set(visible "")
  if(status EQUAL 0)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" visible "${listing}")
  endif()
  fat_parse_archs(targets REQUEST "${request}" SUPPORTED ${supported} VISIBLE ${visible}
    PROCESSOR "${CMAKE_SYSTEM_PROCESSOR}")
  set(FAT_TARGETS "${targets}" PARENT_SCOPE)

  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER "${compiler}" PARENT_SCOPE)
  endif()
  # Only for CMake's own compiler test: groups set theirs, because this variable rejects 100f.
  string(REGEX MATCH "^[0-9]+" oldest "${targets}")
  set(CMAKE_CUDA_ARCHITECTURES ${oldest}-virtual PARENT_SCOPE)
  # The compiler wheels keep their libraries in lib, where nvcc does not look.
  cmake_path(GET compiler PARENT_PATH bin)
  if(EXISTS "${bin}/../lib/libcudart_static.a" AND NOT EXISTS "${bin}/../lib64")
    cmake_path(GET bin PARENT_PATH root)
    set(CMAKE_CUDA_FLAGS_INIT "${CMAKE_CUDA_FLAGS_INIT} -L\"${root}/lib\"" PARENT_SCOPE)
  endif()
endfunction()
