#[[
fat_find_nvcc(<nvcc> <supported> [<minimum version>])

Finds a working nvcc that is new enough, and the architecture numbers it builds. It also sets
FAT_LACKS_FAMILIES, to whether that nvcc has no targets such as 100f. It tries CMAKE_CUDA_COMPILER, CUDACXX,
CUDA_HOME, CUDA_PATH, PATH, /usr/local/cuda, and NVIDIA's compiler wheels in CMAKE_PREFIX_PATH.
]]
function(_fat_nvcc_version out nvcc)
  execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE text RESULT_VARIABLE status ERROR_QUIET)
  set(${out} "" PARENT_SCOPE)
  if(status EQUAL 0 AND text MATCHES "release ([0-9]+\\.[0-9]+)")
    set(${out} ${CMAKE_MATCH_1} PARENT_SCOPE)
  endif()
endfunction()

function(_fat_nvcc_works result candidate)
  _fat_nvcc_version(version "${candidate}")
  if(NOT version OR version VERSION_LESS minimum)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

function(fat_find_nvcc out_nvcc out_supported)
  set(minimum "${ARGN}")
  set(wanted nvcc)
  if(minimum)
    set(wanted "nvcc ${minimum} or later")
  endif()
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
    message(FATAL_ERROR "No working ${wanted} was found. Install the CUDA toolkit, set CUDACXX to an "
                        "nvcc, or build for the CPU alone with CUDA_ARCHS=none.")
  endif()
  _fat_nvcc_version(version "${nvcc}")
  if(version AND version VERSION_LESS minimum)
    message(FATAL_ERROR "'${nvcc}' is from CUDA ${version}, but this project needs ${wanted}. Name "
                        "a newer one in CUDACXX or CMAKE_CUDA_COMPILER, or leave both unset.")
  endif()
  execute_process(COMMAND "${nvcc}" --list-gpu-arch OUTPUT_VARIABLE listing RESULT_VARIABLE status)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "'${nvcc} --list-gpu-arch' failed: ${status}. Set CUDACXX to a working nvcc.")
  endif()
  string(REGEX MATCHALL "[0-9]+" supported "${listing}")
  execute_process(COMMAND "${nvcc}" --dryrun -arch=sm_100f -x cu -c /dev/null
    RESULT_VARIABLE lacks_families OUTPUT_QUIET ERROR_QUIET)
  set(FAT_LACKS_FAMILIES "${lacks_families}" PARENT_SCOPE)
  set(${out_nvcc} "${nvcc}" PARENT_SCOPE)
  set(${out_supported} "${supported}" PARENT_SCOPE)
endfunction()
