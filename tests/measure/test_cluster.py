import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from dask_cluster import DaskCluster, wait_until

from tunecli.core.errors import InputError
from tunecli.core.machine import usable_cores
from tunecli.core.records import Candidate
from tunecli.core.settings import Settings
from tunecli.measure.cluster import hosts as cluster_hosts
from tunecli.measure.cluster import pool as cluster
from tunecli.measure.trial import Job
from tunecli.ops.base import REGISTRY as OPERATORS
from tunecli.ops.loading import load_plugins
from tunecli.spec.workloads import workload_from
from tunecli.templates.base import REGISTRY

dask = pytest.importorskip("dask")

SPEC = {"op": "matmul", "m": 8, "n": 32, "k": 8}

# Only the coordinator is given this file. Each build notes its process and its host, and waits
# while there is a file `hold-<host>`.
PLUGIN = """
import os, pathlib, time
from tunecli.ops.conv.matmul import Matmul
from tunecli.templates.x86.generic import X86Generic

class Product(Matmul):
    names = ("product",)

class Traced(X86Generic):
    name = "x86.traced"

    def build(self, op, target, config):
        folder, host = pathlib.Path({folder!r}), os.environ["DASK_TUNECLI__HOST"]
        with (folder / "builds").open("a") as builds:
            print(host, os.getpid(), file=builds)
        while (folder / f"hold-{{host}}").exists():
            (folder / f"held-{{host}}").touch()
            time.sleep(0.02)
        return super().build(op, target, config)
"""


@pytest.fixture
def plugin(tmp_path):
    file = tmp_path / "traced.py"
    file.write_text(PLUGIN.format(folder=str(tmp_path)))
    yield file
    REGISTRY.pop("x86.traced", None)
    OPERATORS.pop("product", None)


@pytest.fixture(autouse=True)
def without_other_tests_plugins(monkeypatch):
    for name, template in list(REGISTRY.items()):
        if not type(template).__module__.startswith("tunecli.templates."):
            monkeypatch.delitem(REGISTRY, name)


def builds(folder):
    return [line.split() for line in (folder / "builds").read_text().splitlines()]


def gone(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return wait_until(lambda: not any(map(alive, processes)), 10)


def children(process):
    return psutil.Process(process.pid).children(recursive=True)


def test_a_worker_killed_mid_run_and_one_that_joins_lose_and_repeat_no_trial(tmp_path, plugin):
    (tmp_path / "w.yaml").write_text(json.dumps(SPEC | {"op": "product"}))
    (tmp_path / "settings.yaml").write_text("workers: 1\nthreads: 1\nsearch: random\n")
    log = tmp_path / "tuning.jsonl"
    with DaskCluster(tmp_path) as dask_cluster:
        first = dask_cluster.worker("a")
        command = [sys.executable, "-m", "tunecli", "tune", "w.yaml", "--trials", "12"]
        command += ["--config", "settings.yaml", "--plugin", plugin, "--template", "traced"]
        tune = subprocess.Popen(
            [*command, "--cluster", dask_cluster.address],
            cwd=tmp_path,
            stderr=subprocess.PIPE,
            text=True,
        )
        dask_cluster.processes.append(tune)
        wait_until(lambda: tune.poll() or (log.exists() and '"trial"' in log.read_text()))
        assert tune.poll() is None, tune.stderr.read()
        (tmp_path / "hold-a").touch()
        wait_until((tmp_path / "held-a").exists)
        orphans = children(first)
        first.kill()
        assert len(orphans) >= 2 and gone(orphans)
        second = dask_cluster.worker("b")
        _, printed = tune.communicate(timeout=60)
        assert tune.returncode == 0, printed
        assert gone(children(second))
    assert "lost the worker" in printed and "Traceback" not in printed
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    trials = [line for line in lines if line["kind"] == "trial"]
    assert len({json.dumps(trial["config"]) for trial in trials}) == len(trials) == 12
    assert {trial["status"] for trial in trials} <= {"ok", "duplicate"}
    assert lines[-1]["kind"] == "best"
    assert {host for host, _ in builds(tmp_path)} == {"a", "b"}


@pytest.mark.skipif(usable_cores() < 2, reason="the odd machine is one with fewer cores")
def test_hosts_of_one_kind_share_batches_and_outlast_a_frozen_one(
    tmp_path, plugin, monkeypatch, caplog
):
    load_plugins([plugin])
    workload = workload_from(SPEC)
    with DaskCluster(tmp_path) as dask_cluster:
        twins = [dask_cluster.worker("a"), dask_cluster.worker("a")]
        other = dask_cluster.worker("b")
        dask_cluster.worker("odd", prefix=["taskset", "-c", str(min(os.sched_getaffinity(0)))])
        settings = Settings(cluster=dask_cluster.address, workers=1, plugins=[plugin])
        with cluster.open_cluster(settings) as hosts:
            wait_until(lambda: "another kind of machine: threads 1" in caplog.text)
            assert hosts.width == 2
            assert sorted(bool(children(twin)) for twin in twins) == [False, True]

            job = Job(workload.op, workload.key, workload.tolerance, hosts.target)
            space = REGISTRY["x86.traced"].space(job.op, job.target, job.tolerance)
            every = [Candidate("x86.traced", config) for config in space.grid()][::5]
            outcomes = list(hosts.measure(job, every[:4]))
            assert sorted(repr(c) for c, _ in outcomes) == sorted(map(repr, every[:4]))
            assert {host for host, _ in builds(tmp_path)} == {"a", "b"}
            known = {outcome.code for _, outcome in outcomes}
            again = hosts.measure(job, every[:2], known_code=known)
            assert [outcome.status for _, outcome in again] == ["duplicate"] * 2
            assert not list(hosts.measure(job, every[4:6], deadline=time.monotonic() - 1))

            (tmp_path / "builds").unlink()
            finalists, (winner, fresh) = hosts.race(job, every[4:7])
            assert winner in finalists and fresh.samples_ms
            assert len({host for host, _ in builds(tmp_path)}) == 1

            monkeypatch.setattr(cluster_hosts, "SILENCE_S", 2.0)
            other.send_signal(signal.SIGSTOP)
            outcomes = dict(hosts.measure(job, every[7:10]))
            assert set(outcomes) == set(every[7:10])
            assert {outcome.status for outcome in outcomes.values()} <= {"ok", "duplicate"}
            assert "lost the worker" in caplog.text

            dask_cluster.scheduler.kill()
            with pytest.raises(InputError, match="lost the cluster's scheduler"):
                list(hosts.measure(job, every[10:11]))


def test_two_runs_take_turns_on_a_host_and_an_idle_one_is_ended(tmp_path, plugin):
    load_plugins([plugin])
    workload = workload_from(SPEC)
    with DaskCluster(tmp_path) as dask_cluster, ThreadPoolExecutor() as threads:
        worker = dask_cluster.worker("a")
        settings = Settings(cluster=dask_cluster.address, workers=1, plugins=[plugin])
        with cluster.open_cluster(settings) as one, cluster.open_cluster(settings) as two:
            job = Job(workload.op, workload.key, workload.tolerance, one.target)
            space = REGISTRY["x86.traced"].space(job.op, job.target, job.tolerance)
            batch = [Candidate("x86.traced", space.default)]
            one._client.run(setattr, cluster_hosts.agent, "IDLE_S", 0.1)
            (tmp_path / "hold-a").touch()
            runs = [threads.submit(list, run.measure(job, batch)) for run in (one, two)]
            wait_until((tmp_path / "held-a").exists)
            time.sleep(0.5)
            started = len(builds(tmp_path))
            (tmp_path / "hold-a").unlink()
            assert [run.result()[0][1].status for run in runs] == ["ok", "ok"]
            assert (started, len(builds(tmp_path))) == (1, 2)
            assert gone(children(worker))


def test_dask_sees_that_a_run_uses_its_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster_hosts, "_BUSY_S", 0.5)
    with DaskCluster(tmp_path) as dask_cluster:
        dask_cluster.worker("a")
        with cluster.open_cluster(Settings(cluster=dask_cluster.address, workers=1)) as hosts:
            ask = hosts._client.run_on_scheduler

            def shorten_idle_timeout(dask_scheduler):
                dask_scheduler.idle_timeout = 0.4

            wait_until(lambda: ask(lambda dask_scheduler: dask_scheduler.adaptive_target()) == 1)
            ask(shorten_idle_timeout)
            for _ in range(15):
                ask(lambda dask_scheduler: dask_scheduler.check_idle())
                time.sleep(0.1)
            assert hosts.call(abs, -1) == 1


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_takes_dasks_own_settings(tmp_path, monkeypatch):
    cert, key = str(tmp_path / "cert.pem"), str(tmp_path / "key.pem")
    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test"
    subprocess.run(
        [*request.split(), "-out", cert, "-keyout", key], check=True, capture_output=True
    )
    options = ["--protocol", "tls", "--tls-ca-file", cert, "--tls-cert", cert, "--tls-key", key]
    with DaskCluster(tmp_path, *options) as dask_cluster:
        settings = Settings(cluster=dask_cluster.address, workers=1)
        with pytest.raises(InputError, match=r"distributed\.comm\.tls"):
            cluster.open_cluster(settings)
        flat = {"ca-file": cert, "client.cert": cert, "client.key": key}
        with dask.config.set({f"distributed.comm.tls.{k}": v for k, v in flat.items()}):
            with monkeypatch.context() as patch, pytest.raises(InputError, match="dask worker"):
                patch.setattr(cluster_hosts, "VACANT_S", 0.1)
                cluster.open_cluster(settings)
            dask_cluster.worker("a")
            with cluster.open_cluster(settings) as hosts:
                assert hosts.target.runnable
            monkeypatch.setattr(cluster_hosts.agent, "code_versions", lambda _: {"tunecli": "0"})
            with pytest.raises(InputError, match="another version of tunecli"):
                cluster.open_cluster(settings)


@pytest.mark.parametrize("address", ["tcp://127.0.0.1:{}", "127.0.0.1:port", "ftp://127.0.0.1:{}"])
def test_an_unreachable_scheduler_is_a_clear_error(address, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_S", 0.3)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match=r"cannot reach a scheduler at .*127\.0\.0\.1"):
            cluster.open_cluster(Settings(cluster=address.format(unused.getsockname()[1])))
