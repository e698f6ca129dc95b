# ggml's own tests and CPU back end, from -DLLAMA_CPP=<its source>, with the installed adapter.
cmake_minimum_required(VERSION 3.25)
project(ggml_tests C CXX)

set(BUILD_SHARED_LIBS ON)
set(CMAKE_CXX_STANDARD 17)
add_subdirectory("${LLAMA_CPP}/ggml" ggml)
find_package(Threads REQUIRED)
find_package(fatattn CONFIG REQUIRED)

add_executable(test-backend-ops "${LLAMA_CPP}/tests/test-backend-ops.cpp")
target_compile_options(test-backend-ops PRIVATE -O1)
target_link_libraries(test-backend-ops PRIVATE ggml Threads::Threads)

set(adapter "${fatattn_DIR}/../../fatattn-ggml")
add_library(adapter SHARED "${adapter}/node.cpp" "${adapter}/routing.cpp")
target_include_directories(adapter PUBLIC "${adapter}")
target_include_directories(adapter SYSTEM PUBLIC "${LLAMA_CPP}/ggml/src")
target_compile_options(adapter PUBLIC -Wall -Wextra -Wshadow -Werror)
target_link_libraries(adapter PUBLIC ggml fatattn::fatattn)

add_library(ggml_backend MODULE ggml_backend.cpp)
add_executable(route_probe route_probe.cpp)
target_link_libraries(ggml_backend PRIVATE adapter)
target_link_libraries(route_probe PRIVATE adapter)
