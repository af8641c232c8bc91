"""Empty stand-ins for NVIDIA's libraries, on which onnxruntime's real CUDA provider opens sessions without a GPU.

Nothing is computed. But the provider reads its options, and takes the nodes for which it has a kernel.
"""

import collections
import re
import subprocess

_ALLOCATE = "(void **address, size_t size) { return posix_memalign(address, 256, size) || !memset(*address, 0, size); }"
_COPY = "(void *target, void *source, size_t size) { memmove(target, source, size); return 0; }"
# Any other function only reports success.
_BODIES = {
    "cudaMalloc": _ALLOCATE,
    "cudaMallocHost": _ALLOCATE,
    "cudaFree": "(void *address) { free(address); return 0; }",
    "cudaMemcpy": _COPY,
    "cudaMemcpyAsync": _COPY,
    "cudnnCreate": "(void **handle) { *handle = handle; return 0; }",
    "cudaStreamEndCapture": "(void *stream, void **graph) { *graph = graph; return 0; }",
    "cudaGetDevice": "(int *index) { *index = 0; return 0; }",
    "cudaGetDeviceCount": "(int *count) { *count = 1; return 0; }",
    "cudaMemGetInfo": "(size_t *unused, size_t *total) { *unused = *total = 1L << 33; return 0; }",
    "cudaGetDeviceProperties": """(int *words) {
        memset(words, 0, 700);
        words[77] = 32;              /* threads in a warp */
        words[80] = 1024;            /* in a block */
        words[90] = 9;               /* the compute capability */
        words[96] = words[97] = 64;  /* multiprocessors, where CUDA 13 and CUDA 12 keep them */
        return 0;
    }""",
}


def compile_c(source, library, *flags):
    command = ["gcc", "-shared", "-fPIC", *flags, "-x", "c", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)


def write_libraries(package, folder):
    """Each library that the provider links to, with the functions that it imports. For LD_LIBRARY_PATH."""
    provider = package / "capi/libonnxruntime_providers_cuda.so"
    imports = subprocess.check_output(["nm", "--dynamic", "--undefined-only", provider], text=True)
    headers = subprocess.check_output(["objdump", "--private-headers", provider], text=True)
    functions = collections.defaultdict(list)
    for name, library in re.findall(r" U (_*cu\w+)(?:@(\S+))?$", imports, re.MULTILINE):
        functions[library or "libcuda.so.1"].append(name)
    # Later releases open cuDNN only when an operator asks for its handle, as MultiHeadAttention always does.
    functions["libcudnn.so"] = ["cudnnCreate", "cudnnDestroy", "cudnnSetStream"]
    for library in ["libcudnn.so", *re.findall(r"NEEDED +(libcu\S+)", headers)]:
        bodies = (
            f"int {name}{_BODIES.get(name.removesuffix('_v2'), '() { return 0; }')}" for name in functions[library]
        )
        source = "\n".join(["#include <stdlib.h>", "#include <string.h>", *bodies])
        compile_c(source, folder / library, f"-Wl,-soname,{library}", "-Wl,--default-symver")
    return folder


def write_nvml(folder, driver, *capabilities):
    """NVIDIA's management library, for a driver of CUDA `driver`, such as 12080, with GPUs such as (8, 6)."""
    table = ", ".join(f"{{{major}, {minor}}}" for major, minor in [*capabilities, (0, 0)])
    source = f"""
        static int gpus[][2] = {{{table}}};
        int nvmlInit_v2(void) {{ return 0; }}
        int nvmlShutdown(void) {{ return 0; }}
        int nvmlSystemGetCudaDriverVersion_v2(int *version) {{ *version = {driver}; return 0; }}
        int nvmlDeviceGetCount_v2(unsigned *count) {{ *count = {len(capabilities)}; return 0; }}
        int nvmlDeviceGetHandleByIndex_v2(unsigned index, int **gpu) {{ *gpu = gpus[index]; return 0; }}
        int nvmlDeviceGetCudaComputeCapability(int *gpu, int *major, int *minor) {{
            *major = gpu[0], *minor = gpu[1];
            return 0;
        }}
    """
    compile_c(source, library := folder / "libnvidia-ml.so.1")
    return library
