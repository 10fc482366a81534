"""What can be read off the Dockerfile, and the image's entry point."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT


def test_the_image_accepts_every_driver_of_its_major_version():
    stages = re.split(r"^FROM ", (ROOT / "docker/Dockerfile").read_text(), flags=re.MULTILINE)
    # Without its own ARG the last stage would read CUDA as empty.
    assert re.search(r'ARG CUDA\n.*ENV NVIDIA_REQUIRE_CUDA="cuda>=\$\{CUDA}\.0"', stages[-1], re.S)
    base = next(stage for stage in stages if stage.startswith("${BASE}"))
    assert re.search(r"rm -rf .*/usr/local/cuda\*/compat", base)


@pytest.mark.parametrize("cuda", ["12", "13"])
def test_the_cuda_version_alone_chooses_the_base(cuda):
    text = (ROOT / "docker/Dockerfile").read_text()
    stage = re.search(r"^ARG BASE=(.*)", text, re.MULTILINE)[1].replace("${CUDA}", cuda)
    assert re.search(rf"^FROM nvidia/cuda:{cuda}\.\S+ AS {stage}$", text, re.MULTILINE)


@pytest.mark.skipif(sys.platform != "linux", reason="the image is for Linux")
def test_containers_that_share_a_new_cache_each_find_all_of_it(tmp_path):
    for folder in "bin", "venv/bin", "compiled/engine":
        (tmp_path / folder).mkdir(parents=True)
    for number in range(300):
        (tmp_path / f"compiled/engine/{number}.nbc").write_bytes(bytes(10_000))
    entry, program = (
        shutil.copy(ROOT / "docker/gpu-krls", tmp_path / "bin"),
        tmp_path / "venv/bin/gpu-krls",
    )
    program.write_text('#!/bin/sh\nfind "$NUMBA_CACHE_DIR" -size 10000c | wc -l\n')
    program.chmod(0o755)
    options = {
        "env": os.environ | {"GPU_KRLS_CACHE": str(tmp_path / "cache")},
        "stdout": subprocess.PIPE,
    }
    containers = [subprocess.Popen(["sh", entry], **options) for _ in range(8)]
    assert [int(one.communicate()[0]) for one in containers] == [300] * 8
    assert [path.name for path in tmp_path.glob("cache/*/*")] == ["numba"]
