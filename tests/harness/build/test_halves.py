"""A unit's halves must make the program that nvcc makes of the whole, or fail and leave the verdict to it."""

import subprocess

import pytest
import torch

from harness import evaluate
from harness.build import BuildError, ToolchainError, halves, headers, toolchain
from harness.build.sources import Sources
from harness.build.splitting import split

KERNEL = "__global__ void fill(float* y, int n) { y[threadIdx.x] = n; }\n"
LAUNCH = "fill<<<1, 32>>>(nullptr, 3)"
PROGRAM = """#include <cuda_runtime.h>
#include <stdio.h>
#define TILE 16
#define START(T) tuned::scale<T, TILE><<<dim3(2, 3), TILE, 64>>>(T(1.5), Shape{4, 5})
struct Shape { int rows, columns; };
constexpr int WARP = 32;
__host__ __device__ int parts(int n) { return (n + WARP - 1) / WARP; }
__device__ __forceinline__ float lane() { return threadIdx.x; }
namespace tuned {
template <class T, int N>
__global__ void __launch_bounds__(64) scale(T by, Shape shape) { printf("%f", by * lane() * parts(N)); }
}
extern "C" __global__ void plain(float first, Shape shape = {7, 8}) {}
int main() {
  START(float);
  START(int);
  if (parts(40) == 2) plain<<<parts(100), min(-1, 9u)>>>(abs(-2.5f) + __LINE__);
  else plain<<<1, 1>>>(0);
  puts("done");
}
"""
# It stands in for CUDA's runtime, and prints each launch with the bytes of its two arguments.
RUNTIME = """#include <map>
#include <stdio.h>
struct Dim { unsigned x, y, z; } grid, block;
size_t shared;
auto& names() { static std::map<void*, const char*> names; return names; }
extern "C" {
void* __cudaRegisterFatBinary() { return 0; }
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaInitModule() {}
void __cudaRegisterFunction(void*, void* stub, char* name) { names()[stub] = name; }
int __cudaGetKernel(void** kernel, void* stub) { *kernel = stub; return 0; }
int __cudaPushCallConfiguration(Dim g, Dim b, size_t s) { grid = g, block = b, shared = s; return 0; }
int __cudaPopCallConfiguration(Dim* g, Dim* b, size_t* s) { *g = grid, *b = block, *s = shared; return 0; }
void __cudaLaunchKernel(void* kernel, Dim g, Dim b, int** words, size_t s) {
  printf("%s %u %u %u %zu %x %x %x\\n", names().at(kernel), g.x, g.y, b.x, s, words[0][0], words[1][0], words[1][1]);
}
void cudaLaunchKernel(void*, Dim, Dim, int**, size_t) __attribute__((alias("__cudaLaunchKernel")));
}
"""


@pytest.fixture
def compile_():
    try:
        toolkit = toolchain.find_toolkit(torch.version.cuda)
    except ToolchainError:
        pytest.skip("needs nvcc")
    if "clang" in toolchain.host_compiler_version():
        pytest.skip("needs GCC")

    def compile_(file, flags):
        compiler = [toolkit.nvcc] if file.suffix == ".cu" else ["c++", "-isystem", toolkit.home / "include"]
        command = [*compiler, "-O3", *flags, "-c", file, "-o", file.with_suffix(".o")]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise BuildError(done.stderr)
        return file.with_suffix(".o")

    return compile_


def test_the_halves_make_the_launches_that_the_whole_makes(compile_, write, tmp_path, monkeypatch):
    def printed(objects):
        subprocess.run(["c++", *objects, runtime, "-o", tmp_path / "program"], check=True)
        return subprocess.check_output(tmp_path / "program", text=True).splitlines()

    whole, runtime = write("whole.cu", PROGRAM), compile_(write("runtime.cpp", RUNTIME), [])
    expected = printed([compile_(whole, [])])
    assert [line.split()[1:5] for line in expected] == [["2", "3", "16", "64"]] * 2 + [["4", "1", "9", "0"], []]
    monkeypatch.setenv("KERNELGAUGE_CACHE", str(tmp_path / "cache"))
    header = headers.precompiled("#include <stddef.h>\n", halves.host_flags(sources := Sources("one", {})), 0, compile_)
    header.write_text("#error The precompiled form was not used.")
    assert (
        printed(halves.objects(split(PROGRAM), headers.inclusion(header, "one"), whole, sources, compile_)) == expected
    )


@pytest.mark.parametrize(
    ("top", "unit", "words"),
    [
        ("", f"{KERNEL}__device__ int one() {{ return 1; }}\nint run() {{ {LAUNCH}; return one(); }}", "deleted"),
        ("", f"{KERNEL}void run(int n) {{ int sizes[n] = {{1}}; {LAUNCH}; }}", "variable length"),
        ("", f"{KERNEL}double run(float x) {{ {LAUNCH}; return exp10(x); }}", "deleted"),
        ("#define TILE 8\n", "#ifndef TILE\n#define TILE 4\n#endif\n__global__ void k(int* y) { *y = TILE; }", "macro"),
    ],
)
def test_what_could_mean_something_else_in_a_half_does_not_build(top, unit, words, compile_, tmp_path):
    with pytest.raises(BuildError, match=words):
        halves.objects(split(unit), top, tmp_path / "unit.cu", Sources("one", {}), compile_)


@pytest.mark.parametrize(
    "more",
    [
        "__constant__ float taps[9];",
        "__device__ int counter;",
        "int calls = 0;",
        "const int SEED = rand();",
        "static __global__ void hidden() {}",
        "namespace { __global__ void hidden() {} }",
        "using namespace std;",
        "#include <cub/cub.cuh>",
        "#pragma pack(1)",
        "#ifdef __CUDACC__\n#endif",
        "#if CUDART_VERSION > 12000\n#endif",
        "#define KERNEL __global__",
        "int twice(int n) { return 2 * n; }\n__global__ void calls(int* y) { *y = twice(2); }",
        "__global__ void reads(torch::PackedTensorAccessor32<float, 2> x) {}",
        "__global__ void starts() { fill<<<1, 1>>>(nullptr, 0); }",
        "__device__ void nested(Shape shape = Shape(f(g({1})))) {}",
        "void without_brackets() { fill(nullptr, 0); }",
        "void on_host() { __shared__ float tile[4]; }",
        f"#define TIMED(call) call\nvoid timed() {{ TIMED({LAUNCH}); }}",
    ],
)
def test_a_unit_with_more_than_kernels_and_functions_stays_whole(more):
    usual = f'void run() {{ AT_DISPATCH_FLOATING_TYPES(type, "run", ([&] {{ {LAUNCH}; }})); }}'
    cut = split(f"{KERNEL}{usual}")
    assert "AT_DISPATCH" not in cut.device and "threadIdx" not in cut.host
    assert split(f"{KERNEL}{more}\n{usual}") is None


@pytest.mark.parametrize(
    ("flags", "is_split"),
    [
        (["-O3", "--use_fast_math", "-gencode", "arch=compute_90,code=sm_90", "-DTILE=4"], True),
        (["-DA=1,B=2"], False),
        (["-Xcompiler", "-ffast-math"], False),
        (["--default-stream", "per-thread"], False),
        (["-rdc=true"], False),
    ],
)
def test_only_flags_that_both_halves_can_follow_allow_a_split(flags, is_split, compile_):
    assert bool(halves.of(KERNEL, Sources("one", {}, cuda_cflags=flags))) == is_split


USUAL = '''
import torch
from torch.utils.cpp_extension import load_inline

CUDA = """
template <class T>
__global__ void doubled(const T* x, T* y, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = x[i] + x[i];
}
torch::Tensor run(torch::Tensor x) {
  auto y = torch::empty_like(x);
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "run", ([&] {
    doubled<scalar_t><<<x.numel() / 64 + 1, 64>>>(x.data_ptr<scalar_t>(), y.data_ptr<scalar_t>(), x.numel());
  }));
  return y;
}
"""
extension = load_inline("doubles", "torch::Tensor run(torch::Tensor x);", CUDA, functions=["run"])

class ModelNew(torch.nn.Module):
    def __init__(self, channels):
        super().__init__()

    def forward(self, x):
        return extension.run(x)
'''


@pytest.mark.gpu
def test_a_solution_that_is_built_in_halves_is_right(reference, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELGAUGE_CACHE", str(tmp_path))
    problem = (
        f"{reference}Model.__init__ = lambda self, _: nn.Module.__init__(self)\nModel.forward = lambda _, x: x + x"
    )
    records = evaluate(problem, USUAL, dtypes=["float32", "float16"], timing=False, require_custom=True)
    assert [(record.status, record.custom_share) for record in records] == [("correct", 1)] * 2, records[0].message
    (library,) = tmp_path.glob("builds/*/doubles.so")
    assert b"half.cpp" in library.read_bytes()
