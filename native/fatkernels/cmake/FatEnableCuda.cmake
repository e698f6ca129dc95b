#[[
fat_enable_cuda([MINIMUM_VERSION <of the toolkit>])

Resolves the requested GPUs into FAT_TARGETS. The request is the first that is set of CUDA_ARCHS,
CMAKE_CUDA_ARCHITECTURES, CUDAARCHS and TORCH_CUDA_ARCH_LIST, each a CMake variable or else an
environment variable. Unless it is `none`, this enables the CUDA language. The project's other CUDA
targets get its own CMAKE_CUDA_ARCHITECTURES or CUDAARCHS, or else FAT_TARGETS. Call it from the
top-level CMakeLists.txt, after project().
]]
macro(fat_enable_cuda)
  _fat_resolve_targets(${ARGN})
  if(FAT_TARGETS)
    enable_language(CUDA)
    set(CMAKE_CUDA_ARCHITECTURES "${_FAT_OTHER_ARCHITECTURES}")
  endif()
endmacro()

# Where project() enabled CUDA, CMake has cached nvcc's default or CUDAARCHS, which is no request.
function(_fat_forget_cmake_default)
  get_property(languages GLOBAL PROPERTY ENABLED_LANGUAGES)
  get_property(help CACHE CMAKE_CUDA_ARCHITECTURES PROPERTY HELPSTRING)
  if(CUDA IN_LIST languages AND help STREQUAL "CUDA architectures" AND
     "${CMAKE_CUDA_ARCHITECTURES}" STREQUAL "$CACHE{CMAKE_CUDA_ARCHITECTURES}")
    set(CMAKE_CUDA_ARCHITECTURES "" PARENT_SCOPE)
  endif()
endfunction()

# The environment is read on every configure, so that a reused build folder follows it.
function(_fat_first_setting out_name out_value)
  set(${out_name} ${ARGV2} PARENT_SCOPE)
  set(${out_value} "" PARENT_SCOPE)
  foreach(name IN LISTS ARGN)
    foreach(value "${${name}}" "$ENV{${name}}")
      if(NOT value MATCHES "^[;, \t\r\n\"']*$" AND NOT value STREQUAL "OFF")
        set(${out_name} ${name} PARENT_SCOPE)
        set(${out_value} "${value}" PARENT_SCOPE)
        return()
      endif()
    endforeach()
  endforeach()
endfunction()

function(_fat_resolve_targets)
  cmake_parse_arguments(PARSE_ARGV 0 arg "" MINIMUM_VERSION "")
  _fat_forget_cmake_default()
  _fat_first_setting(setting request CUDA_ARCHS CMAKE_CUDA_ARCHITECTURES CUDAARCHS TORCH_CUDA_ARCH_LIST)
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
    PROCESSOR "${CMAKE_SYSTEM_PROCESSOR}" SETTING ${setting})
  set(FAT_TARGETS "${targets}" PARENT_SCOPE)
  list(JOIN targets " " text)
  if(request STREQUAL "")
    message(STATUS "GPU targets, by default: ${text}")
  else()
    message(STATUS "GPU targets, from ${setting}: ${text}")
  endif()

  foreach(others "${CMAKE_CUDA_ARCHITECTURES}" "$ENV{CUDAARCHS}" "${targets}")
    if(NOT others STREQUAL "")
      set(_FAT_OTHER_ARCHITECTURES "${others}" PARENT_SCOPE)
      break()
    endif()
  endforeach()

  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER "${compiler}" PARENT_SCOPE)
  endif()
  # Only for CMake's own compiler test, which rejects 100f.
  string(REGEX MATCH "^[0-9]+" oldest "${targets}")
  set(CMAKE_CUDA_ARCHITECTURES ${oldest}-virtual PARENT_SCOPE)
  # The compiler wheels keep their libraries in lib, where nvcc does not look.
  cmake_path(GET compiler PARENT_PATH bin)
  if(EXISTS "${bin}/../lib/libcudart_static.a" AND NOT EXISTS "${bin}/../lib64")
    cmake_path(GET bin PARENT_PATH root)
    set(CMAKE_CUDA_FLAGS_INIT "${CMAKE_CUDA_FLAGS_INIT} -L\"${root}/lib\"" PARENT_SCOPE)
  endif()
endfunction()
