add_executable(select_probe select_probe.cpp)
target_link_libraries(select_probe PRIVATE fatattn_selection)

add_executable(core_checks core_checks.cpp)
target_link_libraries(core_checks PRIVATE fatattn_core)

add_executable(prefill_items prefill_items.cpp)
target_link_libraries(prefill_items PRIVATE fatattn_selection)

# ci/fuzz builds these, with Clang.
foreach(target calls tuning)
  add_executable(fuzz_${target} EXCLUDE_FROM_ALL fuzz_${target}.cpp)
  target_link_libraries(fuzz_${target} PRIVATE fatattn_selection)
  target_link_options(fuzz_${target} PRIVATE -fsanitize=fuzzer)
endforeach()
target_link_libraries(fuzz_calls PRIVATE fatattn_host)
