import asyncio
import os
import subprocess

from e2b import Sandbox, SandboxException
from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client

UNTIL_GO = "touch /tmp/begun; until test -e /tmp/go; do sleep 0.1; done; echo done"


def pause_once_begun(session):
    subprocess.run(["coppice", "exec", session, "--", "sh", "-c", "until test -e /tmp/begun; do sleep 0.1; done"], check=True)
    subprocess.run(["coppice", "pause", session], check=True, capture_output=True)


async def tools():
    server = StdioServerParameters(command="coppice", args=["mcp"], env=dict(os.environ))
    async with stdio_client(server) as streams, ClientSession(*streams[:2]) as client:
        await client.initialize()
        session = (await client.call_tool("create", {})).content[0].text
        result, _ = await asyncio.gather(client.call_tool("run", {"session": session, "command": UNTIL_GO}), asyncio.to_thread(pause_once_begun, session))
        assert result.is_error and "is paused" in result.content[0].text, result
        await client.call_tool("delete", {"session": session})


box = Sandbox.create()
command = box.commands.run(UNTIL_GO, background=True, timeout=0)
box.pause()
asyncio.run(tools())
try:
    command.wait()
    raise AssertionError("no exception")
except SandboxException as error:
    assert "is suspended" in str(error), error

box.connect()
command = box.commands.connect(command.pid)
box.files.write("/tmp/go", "")
assert command.wait().stdout == "done\n"
box.kill()
print("passed")
