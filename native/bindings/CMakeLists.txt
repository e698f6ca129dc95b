find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native BACKEND_MODULE nanobind_backend NOMINSIZE NB_SUPPRESS_WARNINGS
  call.cpp module.cpp)
target_link_libraries(_native PRIVATE fatattn fatattn_warnings)
target_include_directories(_native PRIVATE ..)
target_compile_definitions(_native PRIVATE FK_LIBRARY="fatattn")
# It shares the system's libstdc++. As C++20, its strings would need a newer one than manylinux has.
set_target_properties(_native PROPERTIES CXX_STANDARD 17 INSTALL_RPATH "$ORIGIN/lib")
install(TARGETS _native LIBRARY DESTINATION fatattn)
