"""Models of what torch does on CUDA: its allocator, its autocast rules and the memory that its kernels need."""
