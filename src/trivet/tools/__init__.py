"""Tools around the compiler: the doctor, the kernel checker, the GPU simulator and the verifier."""
