import assert from "node:assert/strict";
import { test } from "node:test";

import { box, coppice, eventually, link, origin, sh, signIn } from "./rig.mjs";

test("a session's page cannot act as the console", async (t) => {
  await sh(box, "mkdir -p site; echo '<title>guest</title>' > site/index.html; echo 'document.title = \"guest\"' > site/main.js");
  await coppice("DEVELOPER", "exec", "-d", "--cwd", "/home/user/site", box, "--", "python3", "-m", "http.server", "8000");
  const page = await signIn(t, "DEVELOPER");
  const guest = await page.context().newPage();
  await eventually(async () => {
    await guest.goto(origin.replace("console", `8000-${box}`));
    assert.equal(await guest.title(), "guest");
  });
  const routed = { "E2b-Sandbox-Id": box, "E2b-Sandbox-Port": "8000" };
  const key = await page.evaluate(() => localStorage.getItem("coppice.key"));

  const got = await guest.evaluate(async ({ target, routed, key }) => {
    const outcome = (promise) => promise.then(() => "done", () => "refused");
    const socket = new WebSocket(`${target.replace("http", "ws")}/api/terminal`);
    const terminal = outcome(new Promise((onopen, onerror) => Object.assign(socket, { onopen, onerror })));
    await new Promise((onload) => document.body.append(Object.assign(document.createElement("iframe"), { src: target, onload })));
    const opened = open(target);
    // A window that has been cut off from its opener looks closed.
    while (!opened.closed) await new Promise((resolve) => setTimeout(resolve, 20));
    return {
      stored: localStorage.getItem("coppice.key"),
      terminal: await terminal,
      call: await outcome(fetch(`${target}/api/KeyService/GetCaller`, { method: "POST", headers: { Authorization: `Bearer ${key}` }, body: "{}" })),
      script: await outcome(fetch(`${target}/main.js`, { mode: "no-cors" })),
      cached: await outcome(fetch(`${target}/main.js`, { headers: routed, cache: "reload" })),
      worker: await outcome(navigator.serviceWorker.register(`${target}/main.js`)),
      edge: await (await fetch(`${target.replace("console.", "")}/main.js`, { headers: routed })).text(),
    };
  }, { target: origin, routed, key });
  assert.deepEqual(got, { stored: null, terminal: "refused", call: "refused", script: "refused", cached: "refused", worker: "refused", edge: 'document.title = "guest"\n' });
  assert.equal(await guest.frameLocator("iframe").locator("#app").count(), 0);

  // The headers that route to a session on the edge's host do not work on the console's host.
  assert.match(await page.evaluate(async (headers) => (await fetch("main.js", { headers, cache: "no-store" })).text(), routed), /^\/\/ Signs in/);
  assert.equal(await page.evaluate(async () => (await fetch("files?path=x&signature=x")).status), 404);

  assert.deepEqual(await page.context().cookies(), []);
  await page.context().addCookies([{ name: "coppice.key", value: process.env.STRANGER, url: origin }]);
  await page.reload();
  await link(page, "box").waitFor();
});
