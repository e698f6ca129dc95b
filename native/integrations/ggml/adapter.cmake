# Sends the attention of ggml's CUDA back end to fatattn, with no change to ggml's source:
#   cmake -DGGML_CUDA=ON -DCMAKE_PROJECT_ggml_INCLUDE=<this file>
if(CMAKE_VERSION VERSION_LESS 3.25)
  message(FATAL_ERROR "fatattn's adapter needs CMake 3.25 or later, but this is ${CMAKE_VERSION}")
endif()
cmake_policy(VERSION 3.25)

option(FATATTN_GGML_ONLY "Leave ggml's own attention kernels out of its CUDA back end" OFF)

function(_fatattn_expect_known_ggml)
  set(header "${PROJECT_SOURCE_DIR}/src/ggml-cuda/fattn.cuh")
  if(EXISTS "${header}")
    file(READ "${header}" text)
  endif()
  string(REGEX REPLACE "(//|#)[^\n]*|[ \t\r\n;]" "" declared "${text}")
  string(CONCAT known
    "voidggml_cuda_flash_attn_ext(ggml_backend_cuda_context&ctx,ggml_tensor*dst)"
    "boolggml_cuda_flash_attn_ext_supported(intdevice,constggml_tensor*dst)"
    "size_tggml_cuda_flash_attn_ext_get_alloc_size(intdevice,constggml_tensor*dst)")
  if(NOT GGML_VERSION_MAJOR EQUAL 1)
    set(problem "this is ggml '${GGML_VERSION}', not 1.x")
  elseif(NOT declared STREQUAL known)
    set(problem "${header} declares other functions")
  else()
    return()
  endif()
  message(FATAL_ERROR "fatattn does not know this ggml's interface: ${problem}. "
    "It was tried with ggml 1.0.0, as in llama.cpp f5e6915c2 and llama-cpp-python 0.3.38.")
endfunction()

function(_fatattn_join_ggml)
  _fatattn_expect_known_ggml()
  if(NOT TARGET ggml-cuda)
    message(FATAL_ERROR "fatattn joins ggml's CUDA back end, so it needs -DGGML_CUDA=ON")
  endif()
  set(here "${CMAKE_CURRENT_FUNCTION_LIST_DIR}")
  # The installation that this file belongs to, whatever else is on the machine.
  find_package(fatattn CONFIG REQUIRED GLOBAL PATHS "${here}/../cmake/fatattn" NO_DEFAULT_PATH)

  # Apart from ggml-cuda, so that a change of routing needs no CUDA compiler.
  add_library(fatattn_ggml OBJECT "${here}/node.cpp" "${here}/routing.cpp")
  target_compile_features(fatattn_ggml PRIVATE cxx_std_17)
  target_include_directories(fatattn_ggml PRIVATE "${PROJECT_SOURCE_DIR}/src")
  target_link_libraries(fatattn_ggml PRIVATE ggml-base fatattn::fatattn)
  set_target_properties(fatattn_ggml PROPERTIES POSITION_INDEPENDENT_CODE ON)

  get_target_property(sources ggml-cuda SOURCES)
  if(FATATTN_GGML_ONLY)
    list(FILTER sources EXCLUDE REGEX "(^|/)fattn[^/]*\\.cu$")
    set(source "${here}/entry_points.cu")
    set(definitions FATATTN_GGML_ONLY)
  else()
    set(source "${PROJECT_SOURCE_DIR}/src/ggml-cuda/fattn.cu")
    set(definitions flash_attn_ext flash_attn_ext_supported flash_attn_ext_get_alloc_size)
    list(TRANSFORM definitions REPLACE ".+" "ggml_cuda_\\0=stock_\\0")
  endif()
  set_property(SOURCE "${source}" TARGET_DIRECTORY ggml-cuda
    APPEND PROPERTY COMPILE_DEFINITIONS ${definitions})
  set_property(TARGET ggml-cuda
    PROPERTY SOURCES ${sources} "${here}/entry_points.cu" $<TARGET_OBJECTS:fatattn_ggml>)
  target_link_libraries(ggml-cuda PRIVATE fatattn::fatattn)
  # The loader never looks in site-packages.
  set_property(TARGET ggml-cuda APPEND PROPERTY INSTALL_RPATH $<TARGET_FILE_DIR:fatattn::fatattn>)
  message(STATUS "fatattn ${fatattn_VERSION} takes ggml's CUDA attention")
endfunction()

# ggml's targets exist only when its CMakeLists.txt has ended.
cmake_language(DEFER CALL _fatattn_join_ggml)
