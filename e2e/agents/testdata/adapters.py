"""What the adapters of agent frameworks rely on in E2B's API."""

import asyncio
import time

from e2b import (
    AsyncSandbox,
    AuthenticationException,
    BuildException,
    FilesystemEventType,
    InvalidArgumentException,
    Sandbox,
    SandboxException,
    Template,
)


def refused(kind, words, call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no error with {words!r}")


def tags():
    return {tag.tag: str(tag.build_id) for tag in Template.get_tags("adapters")}


def finish(build):
    while (state := Template.get_build_status(build).status.value) != "ready":
        assert state != "error"
        time.sleep(0.05)


box = Sandbox.create(envs={"PATH": "/opt/tools:/usr/bin:/bin"})
assert box.commands.run("echo $PATH").stdout == "/opt/tools:/usr/bin:/bin\n"
for user, home in (None, "/home/user"), ("user", "/home/user"), ("root", "/root"):
    assert box.files.write("note", home, user=user).path == home + "/note"
    assert box.commands.run("cat note; echo; pwd", user=user).stdout == f"{home}\n{home}\n"

refused(InvalidArgumentException, "already exists", box.files.make_dir, "note")
refused(InvalidArgumentException, "not a directory", box.files.list, "note")
refused(SandboxException, "is a directory", box.files.write, "/tmp", "")
refused(SandboxException, "is a directory", box.files.write, "new/", "")
refused(InvalidArgumentException, "cwd '/gone' does not exist", box.commands.run, "true", cwd="/gone")
refused(AuthenticationException, "invalid username: 'ghost'", box.commands.run, "true", user="ghost")
refused(BuildException, "invalid username: 'ghost'", Template.build, Template().from_base_image().run_cmd("true", user="ghost"), "ghost")
refused(SandboxException, "404: template 'never-built' not found", Sandbox.create, "never-built")

box.files.make_dir("watched")
watch = box.files.watch_dir("watched")
for n in range(20):
    for content, kinds in ("new", {"create", "write"}), ("again", {"write"}), ("x" * 300_000, {"write"}):
        box.files.write(f"watched/{n}", content)
        assert {(event.name, event.type.value) for event in watch.get_new_events()} == {(str(n), kind) for kind in kinds}

watch = box.files.watch_dir("watched", recursive=True)
box.files.write("watched/old/in/file", "text")
assert ("old/in/file", "write") in {(event.name, event.type.value) for event in watch.get_new_events()}
box.files.rename("watched/old", "watched/new")
watch.get_new_events()
box.commands.run("echo >watched/new/file; echo >watched/new/in/file")
assert {event.name for event in watch.get_new_events()} == {"new/file", "new/in/file"}
assert box.commands.run("pwd", user="nobody").stdout == "/\n"


async def stream():
    same, events = await AsyncSandbox.connect(box.sandbox_id), []
    await same.files.watch_dir("watched", on_event=events.append)
    await same.files.write("watched/0", "streamed")
    assert {event.type for event in events} == {FilesystemEventType.WRITE}, events

    await same.commands.run("touch shared; ln shared link")
    for _ in range(3):
        await asyncio.gather(*(same.files.write("shared", letter * 3_000_000) for letter in "abc"))
        assert len(set(await same.files.read("link"))) == 1


asyncio.run(stream())
box.kill()

recipe = Template().from_base_image().run_cmd("shopt -q login_shell; sleep 1").set_workdir("/home/user")
first = Template.build_in_background(recipe, "adapters:v1")
assert tags() == {"v1": first.build_id} and Template.exists("adapters")
refused(SandboxException, f"404: tag '{first.build_id}' does not exist", Sandbox.create, f"adapters:{first.build_id}")
finish(first)
assert Template.assign_tags("adapters:v1", "stable").build_id == first.build_id
same_result = Template.build(recipe, "adapters:v2")
other = Template.build(recipe.set_workdir("/tmp"), "adapters:v1")
assert tags() == {"stable": first.build_id, "v2": same_result.build_id, "v1": other.build_id}
for build, directory in (first, "/home/user"), (other, "/tmp"):
    box = Sandbox.create(f"adapters:{build.build_id}")
    assert box.files.write("note", "text", user="root").path == directory + "/note"
    assert box.commands.run("cat note", user="root").stdout == "text"
    box.kill()

own_tag = "018f0000-0000-7000-8000-000000000000"
Template.assign_tags("adapters:v2", own_tag)
for _ in range(7):
    Template.build(recipe, "adapters:v1")
assert tags()[own_tag] == same_result.build_id
refused(SandboxException, "does not exist", Sandbox.create, f"adapters:{other.build_id}")
Template.remove_tags("adapters", ["v1", "v2", "stable", own_tag])
assert not Template.exists("adapters")
refused(SandboxException, "not found", Sandbox.create, f"adapters:{first.build_id}")
print("passed")
