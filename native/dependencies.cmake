# The header-only libraries of the host code, as the target fatattn_headers.
add_library(fatattn_headers INTERFACE)

# nlohmann/json: the system's, or the nlohmann-json Python package, which pip's builds bring.
set(download "${CMAKE_CURRENT_BINARY_DIR}/downloads")
macro(find_json)
  find_path(json nlohmann/json.hpp NO_CACHE NO_CMAKE_FIND_ROOT_PATH
    HINTS "${download}" PATH_SUFFIXES nlohmann_json/include)
endmacro()
find_json()
if(NOT json)
  # This wheel's headers are those of the 3.12.0 release, byte for byte.
  file(WRITE "${download}/requirements.txt" "nlohmann-json==3.12.0 "
    "--hash=sha256:5f6132720fb25d0d70bf0742f8397b49a540dcc193e7312a914f6aa49f054810\n")
  message(STATUS "nlohmann/json was not found; fetching it with pip")
  execute_process(COMMAND python3 -m pip install --quiet --no-deps --target "${download}"
    --requirement "${download}/requirements.txt")
  find_json()
endif()
if(NOT json)
  message(FATAL_ERROR "nlohmann/json 3.11 or later was not found. Install it (nlohmann-json3-dev "
                      "on Debian), or name its prefix in CMAKE_PREFIX_PATH.")
endif()
# Only its own folder: /usr/include would hide the headers of a cross compiler's system.
file(MAKE_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/headers")
file(CREATE_LINK "${json}/nlohmann" "${CMAKE_CURRENT_BINARY_DIR}/headers/nlohmann" SYMBOLIC)
target_include_directories(fatattn_headers SYSTEM INTERFACE "${CMAKE_CURRENT_BINARY_DIR}/headers")

if(FAT_TARGETS)
  find_path(nvtx nvtx3/nvToolsExt.h NO_CACHE NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH
    HINTS ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  if(nvtx)
    target_include_directories(fatattn_headers SYSTEM INTERFACE "${nvtx}")
    target_compile_definitions(fatattn_headers INTERFACE FATATTN_NVTX)
  else()
    message(WARNING "This CUDA toolkit lacks nvtx3/nvToolsExt.h, so calls will have no NVTX ranges.")
  endif()
endif()
