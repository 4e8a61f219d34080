import base64
import os
import urllib.error
import urllib.request

from e2b import TimeoutException
from e2b_code_interpreter import Sandbox

box = Sandbox.create(envs={"WHO": "sandbox"})
box.run_code("x = 20")
assert box.run_code("x + 22").text == "42"
printed = box.run_code("import os; print('é', os.environ['WHO'], os.environ['ONCE']); os.system('echo child >&2');", envs={"ONCE": "1"})
assert ("".join(printed.logs.stdout), printed.logs.stderr) == ("é sandbox 1\n", ["child\n"]), printed
assert box.run_code("1 / 0").error.name == "ZeroDivisionError"

plot = box.run_code("import matplotlib.pyplot as plt\nplt.plot([1, 2])\nplt.show()")
assert base64.b64decode(plot.results[0].png).startswith(b"\x89PNG"), plot
assert box.run_code("import pandas\npandas.DataFrame({'a': [1, 2]})").results[0].data == {"a": [1, 2]}

try:
    box.run_code("import time; time.sleep(1000)", timeout=1)
    raise AssertionError("no exception")
except TimeoutException:
    assert box.run_code("x").text == "20"
other = box.create_code_context(cwd="/tmp")
assert box.run_code("x", context=other).error.name == "NameError"
assert box.run_code("import os; os._exit(1)", context=other).error.name == "KernelDied"
assert box.run_code("import os; os.getcwd()", context=other).text == "/tmp"

try:
    headers = {"E2b-Sandbox-Id": box.sandbox_id, "E2b-Sandbox-Port": "49999"}
    urllib.request.urlopen(urllib.request.Request(os.environ["E2B_SANDBOX_URL"] + "/execute", b'{"code": "1"}', headers))
    raise AssertionError("code ran without a token")
except urllib.error.HTTPError as error:
    assert error.code == 403
box.kill()
print("passed")
