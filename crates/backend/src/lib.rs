//! Tensors, matrix products, parameters and the optimizer kernel of Flashover, on the CPU and CUDA.
