"""A GPU without one: the .cu files compiled for the CPU, and tensors that say they are on CUDA."""
