#[[
fat_speed_up_builds()

Uses ccache when it is installed, and under Ninja runs no more nvcc jobs than memory holds.
FAT_MEGABYTES_PER_JOB (default 2048) is what one job is assumed to need.
]]
function(fat_speed_up_builds)
  find_program(FAT_CCACHE ccache)
  foreach(language CXX CUDA)
    if(FAT_CCACHE AND NOT CMAKE_${language}_COMPILER_LAUNCHER)
      set(CMAKE_${language}_COMPILER_LAUNCHER "${FAT_CCACHE}" PARENT_SCOPE)
    endif()
  endforeach()

  if(NOT FAT_MEGABYTES_PER_JOB)
    set(FAT_MEGABYTES_PER_JOB 2048)
  endif()
  cmake_host_system_information(RESULT megabytes QUERY AVAILABLE_PHYSICAL_MEMORY)
  # In a container the host's figure is not ours to use.
  foreach(limit_file /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes)
    if(EXISTS ${limit_file})
      file(STRINGS ${limit_file} limit REGEX "^[0-9]+$")
      if(limit)
        math(EXPR limit "${limit} / 1048576")
        if(limit LESS megabytes)
          set(megabytes ${limit})
        endif()
      endif()
    endif()
  endforeach()
  math(EXPR jobs "${megabytes} / ${FAT_MEGABYTES_PER_JOB}")
  if(jobs LESS 1)
    set(jobs 1)
  endif()
  set_property(GLOBAL APPEND PROPERTY JOB_POOLS fat_nvcc=${jobs})
  set_property(GLOBAL PROPERTY FAT_JOB_POOL fat_nvcc)
endfunction()
