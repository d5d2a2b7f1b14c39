"""The native back end: the C++ kernels of csrc/, behind the op interface."""
