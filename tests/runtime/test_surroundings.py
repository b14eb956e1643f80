"""Limits and settings that come from outside the program."""

import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest

import bayesmf as bmf
from bayesmf.cli import main
from bayesmf.runtime import memory, threads
from tests.fit.helpers import random_fit

TRAIN, TEST = bmf.datasets.simulate(users=60, items=40, ratings=900).split()


def python(code, **options):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step\n",
            {"job/memory.max": "2000000000", "job/step/memory.max": "max"}
            | {"job/cpu.max": "50000 100000", "job/step/cpu.max": "max 100000"},
        ),
        (
            "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n",
            {"memory/memory.limit_in_bytes": "2000000000"}
            | {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
        ),
    ],
    ids=["nested", "version 1"],
)
def test_control_groups_limit_memory_and_threads(tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_MOUNT", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(threads, "cpu_limit", memory.cpu_limit.__wrapped__)
    monkeypatch.delenv("BAYESMF_THREADS", raising=False)
    assert (memory._memory_limit(), threads.cpu_limit()) == (2e9, 0.5)
    assert threads.thread_count() == 1
    with pytest.raises(bmf.DataError, match=r"3\.0 GB"):
        memory.room_for(3e9, "This", "")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
def test_a_limit_on_address_space_counts():
    code = """if True:
        import resource
        from bayesmf.runtime.memory import free_memory
        resource.setrlimit(resource.RLIMIT_AS, (500_000_000, 500_000_000))
        print(free_memory())"""
    assert 0 < int(python(code)) < 500_000_000


def test_a_read_only_model_is_not_replaced(tmp_path):
    fit, path = random_fit("point", TRAIN), tmp_path / "model.nc"
    path.write_text("precious")
    path.chmod(0o444)
    with pytest.raises(PermissionError):
        fit.save(path)
    assert path.read_text() == "precious"


@pytest.mark.parametrize("given", ["compiledir", "base_compiledir", "PYTENSORRC"])
def test_pytensors_own_folders_hold_when_the_home_cannot_be_written(tmp_path, given):
    home, folder, file = (tmp_path / name for name in ("home", "compiled", "settings"))
    home.touch()  # not even root can make a folder in a file
    file.write_text(f"[global]\nbase_compiledir = {folder}\n")
    env = {name: x for name, x in os.environ.items() if not name.startswith("PYTENSOR")}
    env |= {given: str(file)} if given.isupper() else {"PYTENSOR_FLAGS": f"{given}={folder}"}
    code = "import bayesmf, pytensor.link.numba.cache as x; print(x.config.compiledir)"
    assert Path(python(code, env=env | {"HOME": str(home)}).strip()).is_relative_to(folder)


def test_single_precision_in_pytensors_settings_changes_nothing():
    model = bmf.AdaptivePMF(rank=2)

    def results():
        with model.build(TRAIN):
            quiet = {"progressbar": False, "compute_convergence_checks": False}
            trace = pm.sample(3, tune=3, chains=1, step=bmf.Gibbs(), random_seed=0, **quiet)
        return model.fit(TRAIN).predict(TEST)["mean"], trace["posterior"]["user_factors"]

    with pytensor.config.change_flags(floatX="float32"):
        single = results()
        assert pytensor.config.floatX == "float32"
    for found, expected in zip(single, results(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_chains_on_threads_share_a_likelihoods_compiled_prior_safely(monkeypatch):
    def draws(count):
        monkeypatch.setenv("BAYESMF_THREADS", str(count))
        fit = bmf.PMF(rank=2, likelihood="negative_binomial").sample(TRAIN, draws=6, tune=4)
        return fit.idata["posterior"]["alpha"]

    monkeypatch.setattr("bayesmf.inference.gibbs.chains._WORTH_THREADS", 0)
    mode, expected, interval = pytensor.config.mode, draws(1), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        found = draws(2)
    finally:
        sys.setswitchinterval(interval)
    assert pytensor.config.mode == mode
    np.testing.assert_array_equal(found, expected)


def test_an_upgrade_of_the_vector_code_alone_leaves_no_stale_kernel(tmp_path):
    skipped = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(bmf.__file__).parent, tmp_path / "bayesmf", ignore=skipped)
    (tmp_path / "probe.py").write_text(
        "from bayesmf.kernels.simd import BYTES, kernel\n@kernel\ndef size(): return BYTES"
    )
    code = "import probe, bayesmf.kernels.graph as g; print(probe.size(), g._KERNEL_VERSION)"
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}}
    before, simd = python(code, **options).split(), tmp_path / "bayesmf/kernels/simd.py"
    simd.write_text(simd.read_text().replace("BYTES = 64", "BYTES = 32"))
    after = python(code, **options).split()
    assert (before[0], after[0]) == ("64", "32")
    assert before[1] != after[1]


def test_one_long_id_costs_only_its_own_length(tmp_path, capsys):
    users = ["x" * 5000, *(f"u{n}" for n in range(4999))]
    frame = pd.DataFrame({"user": users, "item": 1, "rating": np.arange(5000) % 5})
    frame.to_csv(tmp_path / "pairs.csv")
    fit = bmf.baselines.GlobalMean().fit(frame)
    fit.save(tmp_path / "model.nc")
    tracemalloc.start()
    fit.save(tmp_path / "model.nc")
    assert bmf.load(tmp_path / "model.nc").users.equals(fit.users)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6  # 100 MB if each id is padded
    assert main(["predict", str(tmp_path / "model.nc"), str(tmp_path / "pairs.csv")]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert (lines[1].split()[0], max(map(len, lines[2:])) < 80) == (users[0], True)
