"""A vLLM platform plugin that lets the official wheel, which is built for CUDA, run on a CPU.

Only kernels are replaced, so it follows the internals of one version of vLLM.
"""


def register():
    return "plaincpu.platform.PlainCpu"
