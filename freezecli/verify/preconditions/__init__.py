"""What kernels rely on and do not check. On made-up operands that break it, they crash or guess."""
