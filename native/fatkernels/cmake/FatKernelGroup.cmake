#[[
fat_kernel_group(<name> SOURCES <files...> ARCHS <archs...>
                 [FAMILY <family>] [MEGABYTES <n>] [EXPECT_SASS <opcodes...>] [UNVERIFIED] [MAY_SPILL])

Declares a group of kernels that share their architectures; fat_add_kernel_groups builds it.
SOURCES are relative to the calling file. ARCHS is described in FatGroupImages.cmake. A group with
a FAMILY can be left out of a build. EXPECT_SASS goes to the manifest, for a release check.
UNVERIFIED marks, in the registry, a group that has never run on a GPU. Unless it MAY_SPILL, a
spilled register is a compiler warning. MEGABYTES is what nvcc needs for each source, if that is
more than usual.
]]
function(fat_kernel_group name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "UNVERIFIED;MAY_SPILL" "FAMILY;MEGABYTES"
    "SOURCES;ARCHS;EXPECT_SASS")
  if(arg_UNPARSED_ARGUMENTS OR NOT arg_SOURCES OR NOT arg_ARCHS)
    message(FATAL_ERROR "fat_kernel_group(${name}) needs SOURCES and ARCHS, and no unknown words.")
  endif()
  list(TRANSFORM arg_SOURCES PREPEND "${CMAKE_CURRENT_LIST_DIR}/" REGEX "^[^/]")
  set_property(GLOBAL APPEND PROPERTY FAT_GROUPS ${name})
  foreach(field SOURCES ARCHS FAMILY MEGABYTES EXPECT_SASS UNVERIFIED MAY_SPILL)
    set_property(GLOBAL PROPERTY FAT_GROUP_${name}_${field} "${arg_${field}}")
  endforeach()
endfunction()
