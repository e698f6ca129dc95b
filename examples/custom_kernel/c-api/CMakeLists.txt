# The same operation as a shared library, for hosts with no Python.
add_library(_gram SHARED exports.cpp)
fat_add_kernel_groups(_gram RUNTIME gram)
set_target_properties(_gram PROPERTIES OUTPUT_NAME gram PUBLIC_HEADER gram.h)
install(TARGETS _gram)
