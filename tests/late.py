"""A kernel that lets the next one start at once, and writes only after some cycles."""

from autotune.codegen.recipe import Entry, Recipe
from autotune.runtime.launcher import card, describe_gpu
from autotune.runtime.symbols import Trace

LATE_COPY = """
extern "C" __global__ void late_copy(short* to, const short* from, int count, long long cycles) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  for (long long start = clock64(); clock64() - start < cycles;) {}
  for (int i = threadIdx.x; i < count; i += blockDim.x) to[i] = from[i];
}
"""


def late_copier(builder, threads=256):
    """It takes two addresses, the number of 16-bit words, and the cycles."""
    folder = builder.follow(Recipe("cuda", describe_gpu(0).arch, LATE_COPY, {}, [Entry("late_copy")])).result().folder

    def late_copy(*arguments):
        trace, own = Trace(), card(0)
        with own.current(folder):
            own.launch(folder / "late_copy.cubin", [1], threads=threads).write(trace, own.current_stream(0), *arguments)
        bound = trace.compile("late_copy")()
        bound[0](bound)

    return late_copy
