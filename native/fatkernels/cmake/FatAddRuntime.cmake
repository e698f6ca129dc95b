#[[
_fat_add_runtime(<target> <name> <registry text> <object libraries...>)

Builds ../runtime for one library, as the static library <target>_runtime, and links it. Other
targets with that library's host code may link it too. <name> is the library's, for its messages and,
in capitals, its environment variables.
]]
function(_fat_add_runtime target name registry)
  if(NOT name MATCHES "^[A-Za-z_][A-Za-z0-9_]*$")
    message(FATAL_ERROR "RUNTIME is '${name}'; it must be the library's name, as an identifier.")
  endif()
  if(FAT_TARGETS AND CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.5)
    message(FATAL_ERROR "The run time needs CUDA 12.5 or later, not ${CMAKE_CUDA_COMPILER_VERSION}. "
                        "fat_enable_cuda(MINIMUM_VERSION 12.5) passes over older toolkits.")
  endif()
  cmake_path(GET CMAKE_CURRENT_FUNCTION_LIST_DIR PARENT_PATH package)
  cmake_path(GET package PARENT_PATH include_folder)
  set(runtime ${target}_runtime)
  set(generated "${CMAKE_CURRENT_BINARY_DIR}/${runtime}_include")
  file(CONFIGURE OUTPUT "${generated}/kernel_groups.inc" CONTENT "${registry}")

  set(sources device.cpp entry.cpp images.cpp registry.cpp target.cpp)
  if(FAT_TARGETS)
    list(APPEND sources gpu_cuda.cpp)
  else()
    list(APPEND sources gpu_none.cpp)
  endif()
  list(TRANSFORM sources PREPEND "${package}/runtime/")
  add_library(${runtime} STATIC ${sources})
  string(TOUPPER "${name}" prefix)
  list(JOIN FAT_TARGETS " " targets)
  target_compile_definitions(${runtime}
    PUBLIC FK_LIBRARY="${name}" FK_PREFIX="${prefix}_" PRIVATE FK_TARGETS="${targets}")
  target_compile_features(${runtime} PUBLIC cxx_std_20)
  target_include_directories(${runtime} PUBLIC "${include_folder}" "${generated}")
  target_include_directories(${runtime} SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(${target} PRIVATE ${runtime})
  foreach(library IN LISTS ARGN)
    target_include_directories(${library} PRIVATE "${include_folder}")
  endforeach()

  # Libraries that share a process have the same names for their own groups and run times.
  set_target_properties(${target} ${runtime} ${ARGN} PROPERTIES POSITION_INDEPENDENT_CODE ON
    CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden)
endfunction()
