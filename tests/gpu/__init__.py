"""A simulated GPU, on which rlserve's CUDA branches run with a CPU's numbers. See docs/reference/benchmarks.md.

`device` has its streams, memory and graphs, and `modes` runs torch's operations on it. `simulator` installs both and
adds the engine's own rules. `plugin` gives it to the tests marked `cuda`.
"""
