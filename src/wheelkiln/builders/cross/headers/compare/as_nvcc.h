// For comparing a pass over the GPU code, which is nvcc's on every platform: what a source offers to clang's
// own CUDA mode is never run there. The host's pass is compared as clang reads it.
#undef __CUDA__
