"""Every request that tailcut can send, against the oldest and the newest API that it supports."""

import asyncio
import contextlib
import inspect
import json
import re
import subprocess
import sys

import jsonschema
import pytest
import yaml

from tailcut.api.errors import HostError
from tailcut.sandbox.backends.firecracker import api
from tests.support import shared_data

REQUESTS = {
    "boot": [
        *api.boot(vcpus=1, memory_mb=114, arguments="quiet", drives=[]),
        *api.boot(vcpus=api.MAX_VCPUS, memory_mb=65536, arguments="quiet", drives=["layer-0.disk", api.DISK]),
    ],
    "balloon": api.balloon(),
    "snapshot": api.snapshot(),
    "restore": api.restore(),
}


@pytest.fixture(scope="module", params=["1.7.0", "1.16.1"])
def spec(request):
    document = yaml.safe_load(shared_data(f"specs/firecracker-v{request.param}.yaml").read_text())
    # The specs allow unknown fields, and Firecracker doesn't.
    for definition in document["definitions"].values():
        if "properties" in definition:
            definition["additionalProperties"] = False
    return document


def validate(request, spec):
    (methods,) = (
        item for path, item in spec["paths"].items() if re.fullmatch(re.sub("{.*}", r"\\w+", path), request.path)
    )
    (body,) = (item for item in methods[request.method.lower()]["parameters"] if item["in"] == "body")
    jsonschema.Draft4Validator({**body["schema"], "definitions": spec["definitions"]}).validate(request.body)


@pytest.mark.parametrize("name", REQUESTS)
def test_requests_are_valid(name, spec):
    is_too_new = name == "balloon" and spec["info"]["version"] == "1.7.0"
    for request in REQUESTS[name]:
        with pytest.raises(jsonschema.ValidationError) if is_too_new else contextlib.nullcontext():
            validate(request, spec)


def test_no_source_of_requests_is_left_out():
    functions = inspect.getmembers(api, inspect.isfunction)
    builders = {name for name, function in functions if function.__annotations__.get("return") == list[api.Request]}
    assert builders == set(REQUESTS)


@pytest.mark.parametrize("body", [{"vcpu_count": 33, "mem_size_mib": 1}, {"vcpu_count": 1, "mem_size_mib": 1, "x": 1}])
def test_the_validation_can_fail(body, spec):
    with pytest.raises(jsonschema.ValidationError):
        validate(api.Request("PUT", "/machine-config", body), spec)


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (
            b"HTTP/1.1 400 \r\nContent-Length: 9\r\n\r\nno space\xff",
            HostError,
            "refused PUT /snapshot/create: no space",
        ),
        (b"", ConnectionError, "didn't answer PUT /snapshot/create"),
        (b"HTTP/1.1 400 \r\nContent-Length: 9\r\n\r\nno", ConnectionError, "didn't answer"),
    ],
)
def test_a_fault_names_its_request_and_stops_the_rest(tmp_path, monkeypatch, fault, error, message):
    monkeypatch.chdir(tmp_path)
    bodies = []

    async def answer_once_then_fail(reader, writer):
        server.close()
        for reply in (b"HTTP/1.1 204 \r\n\r\n", fault):
            size = re.search(rb"Content-Length: (\d+)", await reader.readuntil(b"\r\n\r\n"))[1]
            bodies.append(json.loads(await reader.readexactly(int(size))))
            writer.write(reply)
        writer.close()

    with asyncio.Runner() as runner:
        server = runner.run(asyncio.start_unix_server(answer_once_then_fail, api.API_SOCKET))
        with pytest.raises(error, match=message):
            runner.run(api.call(api.API_SOCKET, [*api.snapshot(), *api.restore()]))
    assert bodies == [request.body for request in api.snapshot()]


def test_a_host_of_namespace_sandboxes_never_loads_the_http_client():
    program = "import sys, tailcut; tailcut.connect(backend='namespaces').run(''); sys.exit('aiohttp' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
