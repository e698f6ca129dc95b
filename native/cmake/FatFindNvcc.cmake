#[[
fat_find_nvcc(<nvcc> <supported>)

Finds a working nvcc and the architecture numbers it builds. It tries CMAKE_CUDA_COMPILER, CUDACXX,
CUDA_HOME, CUDA_PATH, PATH, /usr/local/cuda, and NVIDIA's compiler wheels in CMAKE_PREFIX_PATH.
]]
function(_fat_nvcc_works result candidate)
  execute_process(COMMAND "${candidate}" --version RESULT_VARIABLE status OUTPUT_QUIET ERROR_QUIET)
  if(NOT status EQUAL 0)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

function(fat_find_nvcc out_nvcc out_supported)
  if(CMAKE_CUDA_COMPILER)
    set(nvcc "${CMAKE_CUDA_COMPILER}")
  elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
    set(nvcc "$ENV{CUDACXX}")
  else()
    list(TRANSFORM CMAKE_PREFIX_PATH APPEND /nvidia/cu13 OUTPUT_VARIABLE wheels)
    find_program(nvcc nvcc NO_CACHE VALIDATOR _fat_nvcc_works PATH_SUFFIXES bin
      HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda ${wheels})
  endif()
  if(NOT nvcc)
    message(FATAL_ERROR "No working nvcc was found. Install the CUDA toolkit, set CUDACXX to an "
                        "nvcc, or build for the CPU alone with CUDA_ARCHS=none.")
  endif()
  execute_process(COMMAND "${nvcc}" --list-gpu-arch OUTPUT_VARIABLE listing RESULT_VARIABLE status)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "'${nvcc} --list-gpu-arch' failed: ${status}. Set CUDACXX to a working nvcc.")
  endif()
  string(REGEX MATCHALL "[0-9]+" supported "${listing}")
  set(${out_nvcc} "${nvcc}" PARENT_SCOPE)
  set(${out_supported} "${supported}" PARENT_SCOPE)
endfunction()
