//! Device memory, NVRTC kernels and cuBLASLt for Flashover.
