"""Merging sources and cutting PTX, as text."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tlpool.nvcc import command, merge, ptx

INCLUDES = "#include <tl_templates/cuda/reduce.h>\n"
HEADER = "// {\n.version 9.0\n.target sm_90a\n.address_size 64\n"


def source(body="x[0] = 1;", before="", includes=INCLUDES):
    head = 'extern "C" __global__ void __launch_bounds__(32, 1) k(float* x)'
    return f"{includes}{before}\n{head} {{\n{body}\n}}\n"


@pytest.mark.parametrize(
    "text",
    [
        source(before="__device__ float helper();"),
        source(before="#define X 1"),
        source(includes='#include "mine.h"\n'),
        source("#define X 1"),
        source("x[0] = __COUNTER__;"),
        source("static int n;"),
        source("printf(__func__);"),
        source("} __device__ int n; void f() {"),
        source("{"),
    ],
)
def test_source_that_could_notice_a_neighbour_is_refused(text):
    assert merge.parse(text) is None


def test_braces_in_strings_and_comments_do_not_count():
    assert merge.parse(source('printf("}\\"}"); // }\n/* } */ char c = \'}\';')).kernels == ("k",)


def test_a_header_that_redefines_names_keeps_its_kernels_apart():
    assert merge.parse(source()).fixed_includes == ()
    assert merge.parse(source(includes="#include <tl_templates/cuda/math.h>\n")).fixed_includes


@pytest.mark.parametrize(
    ("flags", "front"),
    [
        (
            ["--cubin", "-O3", "-Xptxas", "-O1", "--ptxas-options=-v", "-include", "a.h"],
            ("nvcc", "-O3", "-include", "a.h"),
        ),
        (["--cubin", "-O3", *["--use_fast_math", "-O3"] * 2], ("nvcc", "-O3", "--use_fast_math")),
        (["--cubin", "-O3", "-O2", "-O3"], ("nvcc", "-O3", "-O2", "-O3")),
        (["--cubin", "-rdc=true"], None),
        (["--cubin", "-G"], None),
        (["--fatbin"], None),
    ],
)
def test_only_known_flags_are_pooled_and_ptxas_options_stay_with_their_kernel(flags, front):
    assert command.DeviceBuild(("nvcc", *flags), "").front_flags() == front


@pytest.mark.parametrize(
    ("include", "code", "more", "kept"),
    [
        ("tl_templates/cuda/gemm.h", "", (), False),
        ("mine.h", "", (), True),
        ("tl_templates/cuda/gemm.h", "", ("-include", "mine.h"), True),
        ("tl_templates/cuda/gemm.h", "fastertransformer::bf16hadd(a, b);", (), True),
    ],
)
def test_the_bf16_switch_splits_batches_only_where_it_can_matter(include, code, more, kept):
    unit = merge.parse(f'#include <{include}>\nextern "C" __global__ void k() {{ {code} }}')
    assert ("-DENABLE_BF16" in merge.needed(("nvcc", "-DENABLE_BF16", *more), unit)) == kept


NOISE = ["{\n.reg .b32 t;\n}\n", "// }\n", '.pragma "}";\n', "mov.b64 {%r1, %r2}, %rd1;\n", "ret;\n"]
VARIABLES = ["$str", "$str$1", "$str$10", "table"]


@given(
    st.lists(
        st.tuples(st.lists(st.sampled_from(NOISE)), st.sets(st.sampled_from(VARIABLES))),
        min_size=1,
        max_size=12,
    )
)
def test_each_module_has_its_own_kernel_and_only_what_that_reaches(kernels):
    used = sorted(set().union(*(names for _, names in kernels)))
    bodies = [
        "".join(noise) + "".join(f"mov.u64 %rd1, {name};\n" for name in sorted(names))
        for noise, names in kernels
    ]
    text = HEADER + "".join(f".global .align 1 .b8 {name}[2] = {{1, 0}};\n" for name in used)
    text += "".join(
        f"\t// .globl k\n.visible .entry {merge.tag(n)}k(\n)\n{{\n{body}}}\n" for n, body in enumerate(bodies)
    )
    modules = ptx.split(text, [merge.parse(source())] * len(kernels))
    for module, body, (_, names) in zip(modules, bodies, kernels, strict=True):
        if len(names) > 1 and len(kernels) > 1:  # their order could depend on the neighbours
            assert module is None
            continue
        assert module.count(".entry") == 1
        assert f".visible .entry k(\n)\n{{\n{body}}}" in module
        assert {name for name in VARIABLES if f".b8 {name}[2]" in module} == names


@pytest.mark.parametrize(
    "extra",
    [
        ".alias a, b;\n",
        ".global .b8 unused[1];\n",
        ".visible .entry other()\n{\n}\n",
        ".func f()\n{\n",
        ".section .debug_str\n{\n$L__info_string0:\n.b8 1,0 .loc 1 2 3\n}\n",
    ],
)
def test_ptx_that_is_not_understood_is_not_cut(extra):
    with pytest.raises(ptx.Unsplittable):
        ptx.split(f"{HEADER}.visible .entry {merge.tag(0)}k()\n{{\n}}\n{extra}", [merge.parse(source())])


def test_a_file_that_is_not_text_is_not_cut(tmp_path):
    (tmp_path / "batch.ptx").write_bytes(HEADER.encode() + b"\xff")
    with pytest.raises(ptx.Unsplittable, match="not text"):
        ptx.read(tmp_path / "batch.ptx")


def test_code_in_the_header_is_not_copied_to_each_module():
    with pytest.raises(ptx.Unsplittable, match="no header"):
        ptx.split(f".global .b8 a[1];\n{HEADER}.entry {merge.tag(0)}k()\n{{\n}}\n", [merge.parse(source())])


@pytest.mark.parametrize("line", [".loc 1 2 3", ".loc 2 2 3, function_name $L__info_string0"])
def test_ptx_that_ends_before_its_files_or_strings_is_not_cut(line):
    text = f'{HEADER}.visible .entry {merge.tag(0)}k()\n{{\n{line}\n}}\n.file 2 "k.cu"\n'
    with pytest.raises(ptx.Unsplittable, match="is not declared"):
        ptx.split(text, [merge.parse(source())])


@pytest.mark.parametrize(("start", "piece"), [(".func f() {", "/* "), (".global ", "a"), ("", ".global ")])
def test_a_long_run_of_one_token_is_read_once(start, piece):
    """Reading on from each of them would take hours."""
    with pytest.raises(ptx.Unsplittable):
        ptx.split(f"{HEADER}{start}{piece * 1_000_000}(;", [merge.parse(source())])


@pytest.mark.parametrize(
    ("steps", "flags"),
    [
        (['ptxas -arch=sm_90a -m64 -v  "/a b/k.ptx"  -o "/a b/k" '], ["-arch=sm_90a", "-m64", "-v"]),
        (['ptxas -arch=$ARCH "/a b/k.ptx"  -o "/a b/k"'], None),
        (['ptxas -m64 "/a b/k.ptx"  -o "/a b/k"', "fatbinary --create=k"], None),
        (['ptxas -m64 "/a b/k.ptx"  -o "/tmp/other"'], None),
        ([], None),
    ],
)
def test_ptxas_is_run_directly_only_if_it_is_plainly_all_that_nvcc_would_run(tmp_path, steps, flags):
    (tmp_path / "ptxas").touch(0o755)
    printed = "".join(f"#$ {line}\n" for line in ["TOP=/cuda", f"PATH={tmp_path}:/bin", *steps])
    found = command.ptxas_in(printed, Path("/a b/k.ptx"), Path("/a b/k"))
    assert found == (flags and [str(tmp_path / "ptxas"), *flags])
