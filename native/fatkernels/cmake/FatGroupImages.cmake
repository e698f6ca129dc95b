#[[
fat_group_images(<out> ARCHS <archs...> TARGETS <targets...>)

Intersects what a kernel group can use with the targets from fat_parse_archs. In ARCHS, `80+` is
sm_80 and everything later, with PTX; `75` is that architecture alone, as PTX only if its machine
code is not asked for; `90a` is that chip alone; `100f` is that family, or with an nvcc that has no
family targets, each of its chips.
]]
function(fat_group_images out)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "ARCHS;TARGETS")
  set(images "")
  foreach(arch IN LISTS arg_ARCHS)
    string(TOLOWER "${arch}" lower)
    if(NOT lower MATCHES "^(sm_?)?([1-9][0-9]?)\\.?([0-9])([+af]?)$")
      message(FATAL_ERROR "'${arch}' is not a kernel group architecture such as 75, 80+, 90a or 100f.")
    endif()
    set(first ${CMAKE_MATCH_2}${CMAKE_MATCH_3})
    set(family ${CMAKE_MATCH_2})
    set(reach "${CMAKE_MATCH_4}")
    foreach(target IN LISTS arg_TARGETS)
      string(REGEX MATCH "^[0-9]+" number "${target}")
      if(number LESS first)
        continue()
      elseif(reach STREQUAL "+")
        list(APPEND images ${target})
      elseif(reach STREQUAL "")
        if(number EQUAL first AND
           (target MATCHES "-real$" OR NOT arg_TARGETS MATCHES "(^|;)${first}[af]?-real"))
          list(APPEND images ${target})
        endif()
      elseif(target MATCHES "-real$" AND
             (number EQUAL first OR (reach STREQUAL "f" AND number MATCHES "^${family}.$" AND
                                     NOT number EQUAL 101)))  # Thor's old name, and no member
        if(reach STREQUAL "f" AND FAT_LACKS_FAMILIES)
          list(APPEND images ${number}a-real)
        else()
          list(APPEND images ${first}${reach}-real)
        endif()
      endif()
    endforeach()
  endforeach()
  list(REMOVE_DUPLICATES images)
  set(${out} "${images}" PARENT_SCOPE)
endfunction()
