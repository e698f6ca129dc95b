# Installs the library, its header, its CMake and pkg-config packages, the build system and the ggml
# adapter.
include(CMakePackageConfigHelpers)

if(SKBUILD)
  set(libdir fatattn/lib)
  set(includedir fatattn/include)
  # A wheel cannot hold the link libfatattn.so, and its auditors take only ELF files under that
  # name. So -lfatattn finds a linker script.
  set(namelink NAMELINK_SKIP)
  install(FILES sdk/libfatattn.ld DESTINATION ${libdir} RENAME libfatattn.a)
  # The loader never looks in site-packages.
  set(rpath " -Wl,-rpath,\${libdir}")
else()
  set(libdir "${CMAKE_INSTALL_LIBDIR}")
  set(includedir "${CMAKE_INSTALL_INCLUDEDIR}")
  install(FILES ../LICENSE ../NOTICE TYPE DOC)
endif()

install(TARGETS fatattn EXPORT fatattn
  LIBRARY DESTINATION "${libdir}" ${namelink}
  INCLUDES DESTINATION "${includedir}")
install(DIRECTORY include/ DESTINATION "${includedir}")

set(package "${libdir}/cmake/fatattn")
install(EXPORT fatattn NAMESPACE fatattn:: FILE fatattnConfig.cmake DESTINATION "${package}")
write_basic_package_version_file(fatattnConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/fatattnConfigVersion.cmake" DESTINATION "${package}")

install(DIRECTORY fatkernels DESTINATION "${libdir}" PATTERN __pycache__ EXCLUDE)
install(FILES ../LICENSE DESTINATION "${libdir}/fatkernels")
install(FILES sdk/FatKernelsConfig.cmake DESTINATION "${libdir}/cmake/FatKernels")
install(DIRECTORY integrations/ggml/ DESTINATION "${libdir}/fatattn-ggml")
if(SKBUILD)
  # What `fatattn new` copies.
  install(DIRECTORY ../examples/custom_kernel DESTINATION fatattn/share
    REGEX "/custom_kernel/(.*/)?(fatkernels|build|dist|__pycache__|\\.[a-z_]*cache|[^/]*\\.whl)$" EXCLUDE)
endif()

# Relative to the file itself, so that the installation can be moved.
cmake_path(ABSOLUTE_PATH libdir BASE_DIRECTORY "${CMAKE_INSTALL_PREFIX}" OUTPUT_VARIABLE libraries)
cmake_path(ABSOLUTE_PATH includedir BASE_DIRECTORY "${CMAKE_INSTALL_PREFIX}" OUTPUT_VARIABLE headers)
cmake_path(RELATIVE_PATH headers BASE_DIRECTORY "${libraries}")
configure_file(sdk/fatattn.pc.in fatattn.pc @ONLY)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/fatattn.pc" DESTINATION "${libdir}/pkgconfig")
