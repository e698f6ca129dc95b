#[[
fat_add_kernel_groups(<target> REGISTRY <file> [MANIFEST <file>] [FAMILIES <text>] [LINK <targets...>])

Compiles every declared group for its share of FAT_TARGETS, adds it to <target> along with the static
CUDA runtime and its headers, and prints the table of group against architecture. LINK is what the
groups link. FAMILIES, if not empty, keeps only those families.

REGISTRY gets a line per group, for a C++ file that defines the two macros and includes it:
    FAT_BUILT_GROUP(name, verified, "80-real 90-real 90-virtual")
    FAT_ABSENT_GROUP(name)
MANIFEST gets the built groups as JSON: images, object files, expected opcodes and MAY_SPILL.
]]
function(fat_add_kernel_groups target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "REGISTRY;MANIFEST" "FAMILIES;LINK")
  if(arg_UNPARSED_ARGUMENTS OR NOT arg_REGISTRY)
    message(FATAL_ERROR "fat_add_kernel_groups(${target}) needs REGISTRY, and no unknown words.")
  endif()
  get_property(groups GLOBAL PROPERTY FAT_GROUPS)
  string(TOLOWER "${arg_FAMILIES}" wanted)
  string(REGEX MATCHALL "[^;, \t\r\n\"']+" wanted "${wanted}")

  set(families "")
  set(registry "")
  set(manifest "")
  set(table "")
  foreach(group IN LISTS groups)
    foreach(field SOURCES ARCHS FAMILY MEGABYTES EXPECT_SASS UNVERIFIED MAY_SPILL)
      get_property(${field} GLOBAL PROPERTY FAT_GROUP_${group}_${field})
    endforeach()
    list(APPEND families ${FAMILY})
    fat_group_images(images ARCHS ${ARCHS} TARGETS ${FAT_TARGETS})
    if(wanted AND FAMILY AND NOT FAMILY IN_LIST wanted)
      set(images "")
    endif()
    string(SUBSTRING "${group}                        " 0 24 label)
    if(NOT images)
      string(APPEND registry "FAT_ABSENT_GROUP(${group})\n")
      string(APPEND table "\n     ${label}not built")
      continue()
    endif()

    add_library(${group} OBJECT ${SOURCES})
    set_target_properties(${group} PROPERTIES
      CUDA_ARCHITECTURES "${images}" CUDA_RUNTIME_LIBRARY Static POSITION_INDEPENDENT_CODE ON)
    foreach(source IN LISTS SOURCES)
      set_property(GLOBAL APPEND PROPERTY FAT_SOURCE_MEGABYTES ${MEGABYTES})
    endforeach()
    set_property(TARGET ${group} PROPERTY CUDA_COMPILER_LAUNCHER
      sh "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/refuse_slow_code.sh" ${CMAKE_CUDA_COMPILER_LAUNCHER})
    target_compile_options(${group} PRIVATE -Xfatbin=-compress-all -Wno-deprecated-gpu-targets)
    if(NOT MAY_SPILL)
      target_compile_options(${group} PRIVATE -Xptxas=--warn-on-spills)
    endif()
    target_link_libraries(${group} PRIVATE ${arg_LINK})
    target_link_libraries(${target} PRIVATE ${group})
    set_target_properties(${target} PROPERTIES CUDA_RUNTIME_LIBRARY Static)
    target_include_directories(${target} SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

    list(JOIN images " " images)
    list(JOIN EXPECT_SASS " " opcodes)
    set(verified true)
    if(UNVERIFIED)
      set(verified false)
    endif()
    string(APPEND registry "FAT_BUILT_GROUP(${group}, ${verified}, \"${images}\")\n")
    string(APPEND table "\n     ${label}${images}")
    list(APPEND manifest "\"${group}\": {\"images\": \"${images}\", \"expect_sass\": \"${opcodes}\", \
\"may_spill\": $<BOOL:${MAY_SPILL}>, \"objects\": \"$<TARGET_OBJECTS:${group}>\"}")
  endforeach()

  list(REMOVE_DUPLICATES families)
  foreach(family IN LISTS wanted)
    if(NOT family IN_LIST families)
      list(JOIN families ", " families)
      message(FATAL_ERROR "'${family}' is not a kernel family. The families are: ${families}.")
    endif()
  endforeach()

  file(CONFIGURE OUTPUT "${arg_REGISTRY}" CONTENT "${registry}")
  if(arg_MANIFEST)
    list(JOIN manifest ",\n" manifest)
    file(GENERATE OUTPUT "${arg_MANIFEST}" CONTENT "{\n${manifest}\n}\n")
  endif()
  message(STATUS "Kernel groups (real is machine code, virtual is PTX):${table}")
endfunction()
