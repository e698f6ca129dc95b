/* Not an archive: this sends -lfatattn to the shared library. */
INPUT(libfatattn.so.1)
