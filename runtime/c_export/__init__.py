"""`compiled.export_c`: a header and a C file that launch a kernel with no Python."""
