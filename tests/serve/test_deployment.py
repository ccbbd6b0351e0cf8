"""The files in docker/, each under its own tool."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from serve.harness import (
    Client,
    Server,
    ask,
    content,
    finish,
    free_port,
    is_listening,
    parse_events,
    streamed_content,
    wait_for,
)

ROOT = Path(__file__).parents[2]
DOCKER = ROOT / "docker"
ROOTFS = os.environ.get("DRAFTLINE_TEST_ROOTFS")


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program} on PATH")


def run(*command, **environment):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=os.environ | environment
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@contextmanager
def listening(port, *command):
    with subprocess.Popen(list(map(str, command))) as process:
        try:
            wait_for(lambda: is_listening(port) or process.poll() is not None)
            yield Client(port)
        finally:
            process.terminate()


def nginx(folder, replicas):
    port, site = free_port(), (DOCKER / "nginx.conf").read_text()
    for listed, actual in zip((8000, 8001, 8002), (port, *(r.port for r in replicas)), strict=True):
        site = site.replace(f"127.0.0.1:{listed}", f"127.0.0.1:{actual}")
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/pid; events {{}}"
        f"http {{ access_log off; {paths}\n{site} }}"
    )
    return listening(port, "nginx", "-e", folder / "errors", "-c", folder / "nginx.conf")


@needs("nginx")
def test_replicas_agree_and_stopping_one_under_load_loses_nothing(tmp_path, bundle):
    requests = [ask(temperature=1, seed=seed, stream=bool(seed // 2 % 2)) for seed in range(16)]

    def text(request, connection):
        response = finish(connection)
        assert response.status == 200
        if request["stream"]:
            return streamed_content(parse_events(response.body))
        return content(response.json())

    def load(replica):
        return replica.metric("draftline_queue_depth") + replica.metric("draftline_running")

    with (
        Server(tmp_path / "first", bundle) as first,
        Server(tmp_path / "second", bundle) as second,
        nginx(tmp_path, [first, second]) as proxy,
    ):
        expected = [text(request, first.begin(request)) for request in requests]
        assert [text(request, second.begin(request)) for request in requests] == expected
        assert len(set(expected)) == len(requests)

        assert proxy.send(ask(), Origin=proxy.url).status == 200
        assert proxy.send(ask(), Host="elsewhere.invalid").status == 403

        first.steer(hold_at=3)
        second.steer(hold_at=3)
        connections = [proxy.begin(request) for request in requests[:8]]
        wait_for(lambda: load(first) == load(second) == 4)
        first.process.send_signal(signal.SIGTERM)
        wait_for(lambda: first.get("/ready").status == 503)
        connections += [proxy.begin(request) for request in requests[8:12]]
        wait_for(lambda: load(second) == 8)
        first.steer()
        assert first.process.wait(60) == 0
        connections += [proxy.begin(request) for request in requests[12:]]
        second.steer()
        assert list(map(text, requests, connections)) == expected


def test_the_pod_has_a_memory_limit():
    deployment = next(yaml.safe_load_all((DOCKER / "kubernetes.yaml").read_text()))
    resources = deployment["spec"]["template"]["spec"]["containers"][0]["resources"]
    assert resources["limits"]["memory"] == resources["requests"]["memory"]


def test_the_kubernetes_manifests_fit_the_apis_schemas():
    validator = Path(sys.executable).with_name("kubernetes-validate")
    assert run(validator, "--strict", DOCKER / "kubernetes.yaml").stdout.count("passed") == 3


@needs("systemd-analyze")
def test_systemd_accepts_the_unit(tmp_path):
    unit = (DOCKER / "draftline.service").read_text()
    unit = unit.replace("/opt/draftline/bin", str(Path(sys.executable).parent))
    (tmp_path / "draftline.service").write_text(unit)
    report = run("systemd-analyze", "verify", tmp_path / "draftline.service").stderr
    assert "draftline.service" not in report


@needs("docker-compose")
def test_compose_resolves_each_image():
    command = ["-f", DOCKER / "compose.yaml", "--profile", "*", "config", "--format", "json"]
    services = json.loads(run("docker-compose", *command, BUNDLE="/srv/bundle").stdout)["services"]
    assert set(services) == {"cpu", "gpu", "tensorrt"} | {
        f"jetpack{version}{route}" for version in (6, 7) for route in ("", "-gpu")
    }
    assert all(
        ("group_add" in service) == ("jetpack" in name) for name, service in services.items()
    )
    for service in services.values():
        assert service["build"]["context"] == str(ROOT)
        assert service["volumes"][0]["read_only"]
        assert service["ports"][0]["host_ip"] == "127.0.0.1"
        assert service["command"][0] == "--allow-host=localhost"
    keyed = run("docker-compose", *command, BUNDLE="/srv/bundle", DRAFTLINE_API_KEY="k").stdout
    assert json.loads(keyed)["services"]["cpu"]["command"] == ["--allow-host=localhost,*"]


@needs("buildah")
@pytest.mark.skipif(not ROOTFS, reason="needs DRAFTLINE_TEST_ROOTFS, a folder from debootstrap")
def test_the_cpu_image_builds_and_answers(tmp_path, bundle, server, monkeypatch):
    monkeypatch.setenv("BUILDAH_ISOLATION", "chroot")
    buildah = ["buildah", "--storage-driver", "vfs", "--root", tmp_path / "storage"]
    base = run(*buildah, "from", "scratch").stdout.strip()
    run(*buildah, "add", base, ROOTFS, "/")
    if certificates := os.environ.get("PIP_CERT"):
        run(*buildah, "copy", base, certificates, "/pip.crt")
        run(*buildah, "config", "--env", "PIP_CERT=/pip.crt", base)
    run(*buildah, "commit", "--rm", base, "base")
    arguments = ["--build-arg", "BASE_IMAGE=localhost/base", "-f", DOCKER / "Dockerfile"]
    run(*buildah, "build", "--format", "docker", "--pull-never", *arguments, "-t", "cpu", ROOT)

    config = json.loads(run(*buildah, "inspect", "cpu").stdout)["Docker"]["config"]
    container = run(*buildah, "from", "--pull-never", "cpu").stdout.strip()
    mounted = shutil.copytree(bundle, tmp_path / "bundle")
    inside = [*buildah, "run", "--volume", f"{mounted}:/bundle:ro", container, "--"]
    assert run(*inside, "id", "-u").stdout == "10001\n"
    run(*inside, "sh", "-c", "! command -v gcc && ! pip show torch && touch /var/cache/draftline/x")
    port = free_port()
    health_check = [word.replace("8000", str(port)) for word in config["Healthcheck"]["Test"][1:]]
    with listening(
        port, *inside, *config["Entrypoint"], "--host", "127.0.0.1", "--port", port
    ) as image:
        request = ask(temperature=1, seed=3, response_format={"type": "json_object"})
        assert image.ids(request) == server.ids(request)
        assert image.get("/page.js").status == 200
        run(*inside, *health_check)
    wait_for(lambda: not is_listening(port))
    run(*buildah, "rm", "--all")
    run(*buildah, "rmi", "--all")
