import asyncio
import json

import httpx
import pytest
from click.testing import CliRunner

from gateway.cli import main
from tests.support import program


def run(*args, **env):
    return CliRunner().invoke(main, args, env=env, catch_exceptions=False)


def test_a_flag_beats_the_environment_which_beats_the_file(tmp_path):
    (file := tmp_path / "gateway.yaml").write_text("upstream: http://file")

    def upstream(*args, **env):
        return json.loads(run("check", "--json", *args, GATEWAY_CONFIG=str(file), **env).stdout)[
            "upstream"
        ]

    assert upstream() == "http://file"
    assert upstream(GATEWAY_UPSTREAM="http://env") == "http://env"
    assert upstream("--upstream", "http://flag", GATEWAY_UPSTREAM="http://env") == "http://flag"


@pytest.mark.parametrize("command", ["check", "serve"])
@pytest.mark.parametrize(
    ("args", "message"),
    [([], "upstream: is required"), (["--config", "/missing.yaml"], "Cannot read /missing.yaml")],
)
def test_bad_settings_stop_a_command_with_their_cause(command, args, message):
    result = run(command, *args)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    ("flag", "variable"),
    [("--database", "DATABASE_URL"), ("--data-dir", "DATA_DIR"), ("--config", "CONFIG")],
)
def test_an_empty_flag_or_variable_is_refused_and_not_taken_for_the_default(flag, variable):
    check, variable = ("check", "--upstream", "http://app"), f"GATEWAY_{variable}"
    for result in run(*check, flag, "", **{variable: "a"}), run(*check, **{variable: ""}):
        assert result.exit_code == 2
        assert all(word in result.stderr for word in (flag, variable, "is empty"))


async def test_migrate_applies_what_is_pending_once(database):
    async def migrate():
        result = await asyncio.to_thread(run, "migrate", "--json", "--database", database)
        return json.loads(result.stdout)["applied"]

    assert (await migrate())[0] == 1
    assert await migrate() == []


async def test_curl_and_httpx_send_one_post_twice_and_it_runs_once(spawn, upstream):
    gateway = await spawn()
    headers = {"Authorization": "Bearer sk_1", "Idempotency-Key": "k", "Content-Type": "text/plain"}
    flags = [f"-H{name}: {value}" for name, value in headers.items()]

    curl = await asyncio.create_subprocess_exec(
        program("curl"), "-s", "-dpay", *flags, gateway.url, stdout=asyncio.subprocess.PIPE
    )
    first, _ = await curl.communicate()
    async with httpx.AsyncClient(trust_env=False) as client:
        second = await client.post(gateway.url, headers=headers, content="pay")

    assert (second.content, second.headers["Idempotency-Replayed"]) == (first, "true")
    assert len(upstream.runs) == 1
