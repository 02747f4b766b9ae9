import http.client
from types import SimpleNamespace

import pytest
from browsers import serving
from staged_runs import mixed_run

from kernelkiln import SetupError
from kernelkiln.runs.views.web.server import run_server

ROUTES = ("", "version", "view/overview", "view/task-fast", "view/attempt-3")


def request(server, path, method="GET", **headers):
    connection = http.client.HTTPConnection(*server.server_address)
    connection.request(method, path, headers=headers)
    response = connection.getresponse()
    return SimpleNamespace(status=response.status, text=response.read().decode(), headers=response.headers)


def get(server, route="", **headers):
    response = request(server, f"/{server.token}/{route}", **headers)
    return response.text if response.status == 200 else response.status


def test_the_server_answers_only_local_clients_and_serves_no_file(tmp_path):
    with serving(mixed_run(tmp_path)) as server:
        assert server.server_address[0] == "127.0.0.1" and "<h1>Overview" in get(server, Host="localhost:8000")
        assert [get(server, "run.sqlite"), get(server, Host="example.invalid")] == [404, 403]
        assert "Did you mean fast?" in get(server, "view/task-fst")
        assert all("has no attempt" in get(server, f"view/attempt-{word}") for word in ("99", "x", "9" * 30, ""))
        with pytest.raises(SetupError, match=f"port {server.server_port}"):
            run_server(tmp_path, server.server_port)
        (tmp_path / "run.sqlite").unlink()
        assert get(server) == get(server, "version") == 503


def test_every_route_needs_the_whole_token_of_this_server(tmp_path):
    with serving(mixed_run(tmp_path)) as server, serving(tmp_path) as other:
        token = server.token
        assert len(bytes.fromhex(token)) >= 16 and token in server.url
        for start in ("/", f"/{token[:-1]}/", f"/{token}0/", f"/{other.token}/", f"/x/{token}/", "/%C3%A9/"):
            for route in ROUTES:
                refusal = request(server, start + route)
                assert refusal.status == 403 and "whole address" in refusal.text
                assert token not in refusal.text + str(refusal.headers)
        assert [request(server, "/", method).status for method in ("HEAD", "POST")] == [501, 501]


def test_the_token_is_in_no_answer_cookie_referrer_or_log(tmp_path, capfd):
    with serving(mixed_run(tmp_path)) as server:
        for route in (*ROUTES, "nothing"):
            response = request(server, f"/{server.token}/{route}")
            assert response.status == (200 if route in ROUTES else 404)
            assert response.headers["Referrer-Policy"] == "no-referrer" and "Set-Cookie" not in response.headers
            assert server.token not in response.text + str(response.headers)
    assert capfd.readouterr() == ("", "")


def test_a_run_given_by_its_file_has_its_folders_name_and_commands(tmp_path):
    with serving(mixed_run(tmp_path / "mine") / "run.sqlite") as server:
        assert "<title>mine · " in get(server) and f"run --out {tmp_path / 'mine'}<" in get(server)
