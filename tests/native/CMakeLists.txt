find_package(Threads REQUIRED)

# An archive, so that each program takes only what it uses, and may bring its own registry.
add_library(fatattn_parts STATIC $<TARGET_OBJECTS:fatattn_host>
  ../../native/fatkernels/runtime/gpu_none.cpp ../../native/log/probe_none.cpp)
target_link_libraries(fatattn_parts
  PUBLIC fatattn_core fatattn_runtime fatattn_headers Threads::Threads ${CMAKE_DL_LIBS})

foreach(program core_checks prefill_items select_probe)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE fatattn_parts)
endforeach()

# ci/fuzz builds these, with Clang.
foreach(program fuzz_calls fuzz_tuning)
  add_executable(${program} EXCLUDE_FROM_ALL ${program}.cpp)
  target_link_libraries(${program} PRIVATE fatattn_parts)
  target_link_options(${program} PRIVATE -fsanitize=fuzzer)
endforeach()
