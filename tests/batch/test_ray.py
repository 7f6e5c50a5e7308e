import socket
from contextlib import suppress
from importlib.util import find_spec
from ipaddress import ip_address

import psutil
import pytest

from prism.batch.cluster import share_out
from tests.server.process import wait_until

needs_ray = pytest.mark.skipif(not find_spec("ray"), reason="Ray is not installed")


def descendants(process, title):
    """Those whose command line holds `title`."""
    found = []
    for child in process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [child] * (title in " ".join(child.cmdline()))
    return found


@needs_ray
def test_two_workers_of_which_one_is_killed(job, long_job):
    with job.started("--ray", "local", "--workers", 2) as process:
        job.wait_for_records(20, process)
        process.suspend()  # Or the job might end first.
        wait_until(lambda: len(descendants(process, "ray::Worker")) == 2)
        assert not descendants(process, "dashboard.py")
        for member in (process, *descendants(process, "ray::Worker")):
            for connection in member.net_connections():
                assert ip_address(connection.laddr.ip.removeprefix("::ffff:")).is_loopback
        assert job.target.read_bytes().count(b"\n") < len(long_job)
        max(descendants(process, "ray::Worker"), key=lambda x: x.cpu_times().user).kill()
        process.resume()
        said = process.communicate()[1]
        assert process.returncode == 0, said
    assert "a worker died" in said
    assert job.texts() == long_job


@needs_ray
def test_a_workers_refusal_is_one_line(job):
    job.write({"prompt": "a"})
    with job.started("--ray", "local", "--top-p", 2) as process:
        said = process.communicate()[1].splitlines()
        assert process.returncode == 1
    assert [line for line in said if not line.startswith(("Starting", "  "))] == [
        "error: top_p must be a number from 0 to 1, not 2.0"
    ]


@needs_ray
def test_an_address_where_nothing_listens(job):
    job.write({"prompt": "a"})
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with job.started("--ray", f"127.0.0.1:{unused.getsockname()[1]}") as process:
            assert "error: cannot use Ray at" in process.communicate()[1]


@pytest.mark.parametrize(
    ("nodes", "workers", "keywords", "expected"),
    [
        ([{}, {"CPU": 8}, {"CPU": 16}], None, {}, (2, 8, 8, 0)),
        ([{"CPU": 8}], 3, {}, (3, 2, 2, 0)),
        ([{"CPU": 2}], 3, {}, (3, 1, 0.666, 0)),
        ([{"CPU": 8}], 2, {"threads": 8}, (2, 8, 4, 0)),
        ([{"CPU": 8}, {"CPU": 4, "GPU": 1}], 2, {"gpu_layers": "all"}, (2, 2, 2, 0.5)),
        ([{"CPU": 8}], None, {"gpu_layers": "auto"}, (1, 8, 8, 0)),
    ],
)
def test_every_worker_fits(nodes, workers, keywords, expected):
    count, threads, needs = share_out(nodes, workers, keywords)
    assert (count, threads, needs["num_cpus"], needs["num_gpus"]) == expected
