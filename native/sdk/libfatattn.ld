INPUT(libfatattn.so.1)
