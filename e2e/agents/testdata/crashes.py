import asyncio
import json
import os
import subprocess
import sys
import time

from e2b import Sandbox, SandboxException
from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client


def coppice(*args):
    return subprocess.run(["coppice", *args], check=True, capture_output=True, text=True).stdout


def crash(session):
    """Returns once the crash has been noticed, which may be before the session is back."""
    failures = coppice("events", session).count(" failed ")
    input(session + "\n")
    while coppice("events", session).count(" failed ") == failures:
        time.sleep(0.02)


def failure(call, *args):
    try:
        call(*args)
    except SandboxException as error:
        return str(error)
    raise AssertionError("the call did not fail")


def rewind(session):
    coppice("update", session, "--on-crash", "checkpoint", "--full-every", "never")
    coppice("snapshot", "--full", session)
    coppice("exec", session, "--", "touch", "lost")
    crash(session)


box = Sandbox.create()
coppice("snapshot", "--full", box.sandbox_id)
box.files.write("kept", "text")
running = box.commands.run("sleep 1000", background=True)
crash(box.sandbox_id)
assert "processes were lost" in failure(running.wait)
assert box.commands.run("cat kept").stdout == "text"

first_calls = (lambda box: box.commands.run("true"), lambda box: box.files.exists("lost"), lambda box: box.files.write("a", "b"))
for first_call in first_calls:
    box.kill()
    box = Sandbox.create()
    rewind(box.sandbox_id)
    assert "Files that were written in that time are lost" in failure(first_call, box)
    assert not box.files.exists("lost")

box.commands.run("echo kept >file; mkfifo p; exec 3<>p; rm p; sleep 999 >/dev/null 2>&1 &")
end = box.get_info().end_at
if sys.argv[1] == "gvisor":  # Firecracker can save any state.
    said = failure(box.pause)
    assert "cannot save" in said and 'mode="filesystem"' in said, said
    assert box.get_info().end_at == end
    assert json.loads(coppice("inspect", "--json", box.sandbox_id))["state"] == "running"
assert box.pause(mode="filesystem")
assert box.connect().commands.run("! pgrep -x sleep && cat file").stdout == "kept\n"
box.kill()


async def tools():
    server = StdioServerParameters(command="coppice", args=["mcp"], env=dict(os.environ))
    async with stdio_client(server) as streams, ClientSession(*streams[:2]) as client:
        await client.initialize()

        async def call(tool, **arguments):
            result = await client.call_tool(tool, arguments)
            return bool(result.is_error), [part.text for part in result.content]

        _, [session] = await call("create")
        await call("write", session=session, path="kept", content="text")
        crash(session)
        failed, [text, notice] = await call("read", session=session, path="kept")
        assert not failed and text == "text" and "processes were lost" in notice, notice
        assert await call("read", session=session, path="kept") == (False, ["text"])

        rewind(session)
        failed, [said] = await call("run", session=session, command="true")
        assert failed and "Files that were written in that time are lost" in said, said
        await call("delete", session=session)


asyncio.run(tools())
print("passed")
