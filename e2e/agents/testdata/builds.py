import os
import pathlib
import tempfile

from e2b import BuildException, Sandbox, Template, wait_for_port

with tempfile.TemporaryDirectory() as context:
    pathlib.Path(context, "index.html").write_text("built")
    template = (
        Template(file_context_path=context)
        .from_image(os.environ["PRIVATE_IMAGE"], username="puller", password=os.environ["PASSWORD"])
        .copy("index.html", "www/")
        .set_envs({"PORT": "8080"})
        .run_cmd("echo step by $(id -un)")
        .set_start_cmd("httpd -f -p $PORT -h www", "wget -qO- http://127.0.0.1:8080/")
    )
    log = []
    Template.build(template, "by-sdk:v1", cpu_count=1, memory_mb=128, on_build_logs=lambda entry: log.append(entry.message))
assert "step by user" in log, log
assert Template.exists("by-sdk") and not Template.exists("never-built")
Template.assign_tags("by-sdk:v1", "default")
assert sorted(tag.tag for tag in Template.get_tags("by-sdk")) == ["default", "v1"]

box = Sandbox.create("by-sdk")
assert box.commands.run("wget -qO- http://127.0.0.1:8080/").stdout == "built"
box.kill()

server = Template().from_base_image().set_start_cmd("sleep 1; python3 -m http.server 8000", wait_for_port(8000))
Template.build(server, "on-base")
box = Sandbox.create("on-base")
assert "Directory listing" in box.commands.run("curl -sS localhost:8000").stdout
box.kill()

try:
    Template.build(Template().from_base_image().run_cmd("exit 7"), "fails")
    raise AssertionError("no exception")
except BuildException as error:
    assert "code 7" in str(error)
print("passed")
