"""The kernel generator: a function as source files that run without loopfuse."""
