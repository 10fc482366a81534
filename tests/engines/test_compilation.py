"""The kernels compile for real GPUs, and agree with the host about every record and constant."""

import re
from dataclasses import replace

import pytest

from gpu_krls.engines import table
from gpu_krls.engines.cuda import programs
from gpu_krls.engines.cuda.programs import (
    FILES,
    TENSOR_GEOMETRY,
    TUNING_CANDIDATES,
    Geometry,
    program,
)
from gpu_krls.engines.cuda.sources import KERNEL_FOLDER
from tests import nvrtc
from tests.emulator.build import compile_kernels, kernel_names

PRECISIONS = ("mixed", "double", "single")


def instances(name, architecture):
    """Every program that the engine can ask for."""
    if name == "evidence":
        return {program(name, "double", False, Geometry())}
    if name not in ("block", "chunk"):
        return {program(name, precision, name == "filter") for precision in PRECISIONS}
    variants = [(precision, Geometry()) for precision in PRECISIONS]
    if architecture == 90:
        variants += [(precision, TENSOR_GEOMETRY) for precision in ("mixed", "double")]
    if name == "chunk":
        return {program(name, "double", False, geometry) for _, geometry in variants}
    return {
        program(name, precision, False, replace(geometry, slice=length))
        for precision, geometry in variants
        for length in (geometry.slice, programs.THIN)
    }


def assert_compiles_without_spills(source, architecture):
    kernels = nvrtc.resources(source, architecture)
    assert set(kernels) == set(kernel_names(source))
    for name, used in kernels.items():
        assert used["spills"] == 0, name
        assert used["shared"] <= 48 * 1024, name


@pytest.mark.parametrize(
    "architecture",
    [pytest.param(n, marks=[pytest.mark.repeat] * (n != 90)) for n in nvrtc.ARCHITECTURES],
)
@pytest.mark.parametrize("name", FILES)
def test_compiles_without_spills(name, architecture):
    for instance in instances(name, architecture):
        assert_compiles_without_spills(instance.source, architecture)


@pytest.mark.parametrize("geometry", TUNING_CANDIDATES[1:], ids=str)
def test_tuning_candidates_compile_without_spills(geometry):
    assert_compiles_without_spills(program("block", "mixed", False, geometry).source, 90)


PRODUCTS = {
    "project": ["v2.f64"],
    "overlap": ["v2.f64"],
    "extend": ["v2.f64"],
    "back_project": ["v2.f64", "v4.f32"],
    "back_project_wide": ["v2.f64"],
    "gain": ["v4.f32"],
    "gram": ["v4.f32"],
    "downdate": ["v4.f32"],
}


def stages(code):
    """The instructions from a barrier to the next, where they hold a product."""
    return [part for part in code.split("bar.sync")[1:] if "ld.shared" in part]


def test_the_products_load_16_bytes_at_a_time_and_compute_while_they_wait():
    code = nvrtc.ptx_by_kernel(program("block", "mixed", False, Geometry()).source)
    for kernel, kinds in PRODUCTS.items():
        assert stages(code[kernel]), kernel
        for stage in stages(code[kernel]):
            loads = re.findall(r"ld\.global\.([\w.]*f\d+)\s+\{?([^}[]*)", stage)
            assert {kind for kind, _ in loads} == set(kinds), kernel
            assert set(re.findall(r"ld\.shared\.(\S+)", stage)) == {kinds[-1]}, kernel
            # An instruction that used a loaded value would wait there for memory.
            products = stage[: stage.rindex("fma.")]
            for register in re.findall(r"%\w+", " ".join(targets for _, targets in loads)):
                assert len(re.findall(rf"{register}\b", products)) == 1, kernel


def test_host_and_kernels_agree_on_records_and_constants():
    records = {
        "Model": table.MODEL,
        "Call": programs.CALL,
        "Span": programs.SPAN,
        "Task": programs.TASK,
        "ChunkSpan": programs.CHUNK_SPAN,
        "Workspace": programs.WORKSPACE,
    }
    facts = [f"sizeof({name}) == {record.itemsize}" for name, record in records.items()]
    facts += [
        f"__builtin_offsetof({name}, {field}) == {offset}"
        for name, record in records.items()
        for field, (_, offset) in record.fields.items()
    ]
    for name in "RUNNING", "NEEDS_ROOM", "NEEDS_DOUBLE", "FAILED", "PROMOTION_NORM", "WIDE_SAMPLES":
        facts.append(f"{name} == {getattr(table, name)}")
    facts += [f"{k} == {v}" for k, v in vars(programs).items() if k.isupper() and type(v) is int]

    sources = [program(name, "double", False, TENSOR_GEOMETRY) for name in FILES]
    files = dict.fromkeys(file for source in sources for file in source.files)
    assert set(files) <= {path.name for path in KERNEL_FOLDER.iterdir()}
    everything = programs.Program(tuple(files), sources[0].macros)
    compile_kernels(everything.source + "".join(f"static_assert({f});\n" for f in facts))
