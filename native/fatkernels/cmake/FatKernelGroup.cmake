#[[
fat_kernel_group(<name> SOURCES <files...> ARCHS <archs...> [OPTIONS <flags...>] [LINK <targets...>]
                 [FAMILY <family>] [MEGABYTES <n>] [EXPECT_SASS <opcodes...>] [UNVERIFIED] [MAY_SPILL])

Declares a group of kernels that share their architectures; fat_add_kernel_groups builds it.
SOURCES are CUDA or C++, relative to the calling file. ARCHS is described in FatGroupImages.cmake.
OPTIONS are nvcc's; of them, C++ sources get only those that start with -D. A group with a FAMILY
can be left out of a build. EXPECT_SASS goes to the manifest, for a release check. UNVERIFIED
marks, in the registry, a group that has never run on a GPU. Unless it MAY_SPILL, a spilled register
is a compiler warning. MEGABYTES is what nvcc needs for each source, if that is more than usual.
]]
function(fat_kernel_group name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "UNVERIFIED;MAY_SPILL" "FAMILY;MEGABYTES"
    "SOURCES;ARCHS;OPTIONS;LINK;EXPECT_SASS")
  if(arg_UNPARSED_ARGUMENTS OR NOT arg_SOURCES OR NOT arg_ARCHS)
    message(FATAL_ERROR "fat_kernel_group(${name}) needs SOURCES and ARCHS, and no unknown words.")
  endif()
  get_property(waiting GLOBAL PROPERTY FAT_GROUPS)
  if(name IN_LIST waiting)
    message(FATAL_ERROR "The kernel group '${name}' is declared twice.")
  endif()
  list(TRANSFORM arg_SOURCES PREPEND "${CMAKE_CURRENT_LIST_DIR}/" REGEX "^[^/]")
  set_property(GLOBAL APPEND PROPERTY FAT_GROUPS ${name})
  foreach(field SOURCES ARCHS OPTIONS LINK FAMILY MEGABYTES EXPECT_SASS UNVERIFIED MAY_SPILL)
    set_property(GLOBAL PROPERTY FAT_GROUP_${name}_${field} "${arg_${field}}")
  endforeach()
endfunction()

# Sets a variable in the caller for each field named.
macro(_fat_read_group group)
  foreach(field ${ARGN})
    get_property(${field} GLOBAL PROPERTY FAT_GROUP_${group}_${field})
  endforeach()
endmacro()

# The groups that are named, or else all that no library has taken yet.
function(_fat_take_groups out)
  get_property(waiting GLOBAL PROPERTY FAT_GROUPS)
  set(groups ${ARGN})
  if("${groups}" STREQUAL "")
    set(groups ${waiting})
  endif()
  list(REMOVE_DUPLICATES groups)
  foreach(group IN LISTS groups)
    _fat_read_group(${group} SOURCES)
    if(NOT SOURCES)
      message(FATAL_ERROR "'${group}' is not a kernel group. Declare it first, with fat_kernel_group.")
    endif()
    list(REMOVE_ITEM waiting ${group})
  endforeach()
  set_property(GLOBAL PROPERTY FAT_GROUPS "${waiting}")
  set(${out} "${groups}" PARENT_SCOPE)
endfunction()
