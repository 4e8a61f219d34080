import subprocess

from e2b import BuildException, Sandbox, Template

VALUE = "only-for-the-build"


def coppice(*args):
    return subprocess.run(["coppice", *args], check=True, capture_output=True, text=True).stdout


def assert_no_build_session(name):
    assert coppice("ls", "-q", "--label", f"coppice.build={name}:latest") == ""


parent = (
    Template()
    .from_template("with-image-env")
    .set_envs({"TOKEN": VALUE, "GREETING": "$GREETING,built"})
    .run_cmd('test "$GREETING" = a=b,built && echo "${#TOKEN}" >/tmp/step')
    .set_start_cmd('echo "${#TOKEN}" >/tmp/start; sleep 999', 'test "$TOKEN" && test -s /tmp/start')
)
Template.build(parent, "build-envs", memory_mb=128)
assert_no_build_session("build-envs")
assert VALUE not in coppice("template", "inspect", "build-envs") + coppice("template", "ls", "-a", "--json")

box = Sandbox.create("build-envs")
assert box.commands.run('echo $(cat /tmp/step /tmp/start) "[$TOKEN]" $GREETING').stdout == "18 18 [] a=b\n"
assert VALUE not in coppice("ps", "-a", "--json", box.sandbox_id)
box.kill()

# With other memory it boots, and so runs the start command again.
booted = coppice("run", "--template", "build-envs", "--memory", "200MiB", "--", "sh", "-c", 'echo $(cat /tmp/start) "[$TOKEN]"')
assert booted == "18 []\n", booted

try:
    Template.build(Template().from_template("build-envs").run_cmd('exit "${#TOKEN}"'), "build-envs-child")
    raise AssertionError("no exception")
except BuildException as error:
    assert "code 18" in str(error), error
assert_no_build_session("build-envs-child")
print("passed")
