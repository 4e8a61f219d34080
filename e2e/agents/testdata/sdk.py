import hashlib
import os
import time

from e2b import CommandExitException, Sandbox, SandboxException, Secret

SITE, VALUE = os.environ["SITE"], "a-value-that-is-secret"


def fetch(box):
    return box.commands.run(f"curl -sS https://{SITE}/ || echo failed").stdout


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:8]


Secret.create("Site-Token", VALUE)
rules = {SITE: [{"transform": {"headers": {"X-Token": "Bearer " + Secret.fill("site-token")}}}]}
box = Sandbox.create(metadata={"sdk": "python"}, network={"rules": rules})
assert fetch(box) == f"Bearer {'*' * len(VALUE)} {digest('Bearer ' + VALUE)}", fetch(box)
assert Secret.update("site-token", VALUE[::-1]).version == 2
while digest("Bearer " + VALUE[::-1]) not in fetch(box):
    time.sleep(0.1)
box.update_network({"deny_out": ["0.0.0.0/0"], "rules": {SITE: [{"transform": {"headers": {"X-Token": "plain"}}}]}})
assert fetch(box) == "failed\n"
box.update_network({"deny_out": ["0.0.0.0/0"], "allow_out": [SITE], "rules": {SITE: [{"transform": {"headers": {"X-Token": "plain"}}}]}})
assert fetch(box) == "plain " + digest("plain")
assert Secret.destroy("site-token")
try:
    box.update_network({"rules": rules})
    raise AssertionError("no exception")
except SandboxException as error:
    assert 'no secret "site-token"' in str(error)

try:
    box.commands.run("exit 4")
    raise AssertionError("no exception")
except CommandExitException as error:
    assert error.exit_code == 4
try:
    # On a busy host a faster hog can outrun the guest daemon, which is a crash and is reported as one.
    box.commands.run("python3 -c 'import time; held = [time.sleep(0.002) or bytes([1]) * 2**20 for _ in range(100_000)]'")
    raise AssertionError("no exception")
except CommandExitException as error:
    assert "ran out of memory" in error.error, error
assert box.commands.run("sleep 1001 & exec > >(tee log); echo started", timeout=3).stdout == "started\n"
assert box.commands.run("sleep 3.5; pgrep -cfx 'sleep 1001'").stdout == "1\n"
box.files.write("/app/file", "")
assert box.commands.run("stat -c %U /app /app/file").stdout == "user\nuser\n"
assert box.commands.run("whoami", user="root").stdout == "root\n"

watch, changes = box.files.watch_dir("/tmp"), []
content = os.urandom(3 << 20)
box.files.write("/tmp/blob", content)
assert box.files.read("/tmp/blob", format="bytes") == content
while not changes:
    changes = watch.get_new_events()
assert changes[0].name == "blob"
watch.stop()
assert box.files.rename("/tmp/blob", "moved/blob").path == "/home/user/moved/blob"

box.commands.run("sleep 1000", background=True, timeout=0).disconnect()
box.pause(keep_memory=False)
assert [info.state for info in Sandbox.list().next_items() if info.sandbox_id == box.sandbox_id] == ["paused"]
box = Sandbox.connect(box.sandbox_id)
assert box.commands.list() == [] and box.files.exists("moved/blob")
assert box.get_info().metadata == {"sdk": "python"} and box.get_metrics()[0].disk_used > len(content)
assert box.kill() and not Sandbox.kill(box.sandbox_id)
print("passed")
