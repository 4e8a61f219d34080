import assert from "node:assert/strict";
import { readFile } from "node:fs/promises";
import { test } from "node:test";

import { box, button, confirm, coppice, eventually, go, inspect, link, screenshots, see, sh, signIn } from "./rig.mjs";

test("a session is created, goes to sleep although it is watched, and is deleted", async (t) => {
  const page = await signIn(t, "DEVELOPER");
  await page.getByRole("row", { name: /box.*Running.*MiB of/ }).waitFor();
  await screenshots(page, "sessions");
  await button(page, "New session").click();
  await page.getByLabel("Name").fill("no spaces");
  await page.keyboard.press("Enter");
  await see(page.getByRole("alert"), "letters, digits");
  await screenshots(page, "dialog");
  await page.getByLabel("Name").fill("sleepy");
  await confirm(page, "Create");

  // The page asks for usage every two seconds.
  await see(page, /MiB of/);
  await coppice("DEVELOPER", "update", "sleepy", "--idle-pause", "3s");
  await see(page.getByRole("heading", { level: 1 }), "Paused");
  await button(page, "Suspend").click();
  await button(page, "Restore").waitFor();
  await link(page, "Files").click();
  await link(page, ".bashrc").waitFor();
  await link(page, "Terminal").click();
  await button(page, "Open a shell").waitFor();
  assert.equal((await inspect("sleepy")).state, "suspended");

  await button(page, "Delete").click();
  await confirm(page, "Delete");
  await link(page, "box").waitFor();
  assert.equal(await link(page, "sleepy").count(), 0);
  await page.getByLabel("Search").fill("nothing");
  await see(page, "No session matches");
});

test("the timeline shows a diff, forks and rolls back, by keyboard", async (t) => {
  await sh(box, "printf 'one\\n<b>two</b>\\n' > plan.txt");
  await coppice("DEVELOPER", "snapshot", "--name", "first", box);
  await sh(box, "printf 'one\\nthree\\n' > plan.txt; mkdir many; cd many; seq 250 | xargs touch");
  const page = await signIn(t, "DEVELOPER", `sessions/${box}`);
  await button(page, "Snapshot").click();
  await page.getByLabel("Name").fill("second");
  await confirm(page, "Take snapshot");
  await page.getByRole("button", { name: /^second,/ }).waitFor();

  const press = async (...keys) => {
    for (const key of keys) await page.keyboard.press(key);
  };
  const tabTo = async (name) => {
    for (let tabs = 0; (await page.evaluate(() => document.activeElement.textContent)) !== name; tabs++) {
      assert.ok(tabs < 10, `Tab does not reach ${name}`);
      await press("Tab");
    }
  };
  await link(page, "Details").focus();
  await press("Tab", "ArrowLeft", "ArrowLeft", "Enter");
  await see(page.getByRole("region", { name: "Chosen point" }), "first");
  await tabTo("Diff with now");
  await press("Enter");
  await button(page, "Show more").click();
  await page.getByText("/home/user/plan.txt").click();
  await see(page, "-<b>two</b>");
  await see(page, "+three");
  await screenshots(page, "diff");
  assert.equal(await page.getByText(/\/many\/\d+$/).count(), 250);

  await button(page, "Fork from here").press("Enter");
  await press("Enter");
  await see(page, "2 sessions");
  const fork = (await link(page, "Open it").getAttribute("href")).split("/")[2];
  assert.match(await sh(fork, "cat plan.txt"), /two/);
  await coppice("DEVELOPER", "rm", fork);

  await page.getByRole("button", { name: /^first,/ }).press("Enter");
  await tabTo("Roll back to here");
  await press("Enter");
  await confirm(page, "Roll back");
  await see(page, "Before a rollback");
  assert.match(await sh(box, "cat plan.txt"), /two/);
  await screenshots(page, "timeline");
});

test("the terminal runs a shell, survives a change of tab, releases the focus and hangs up", async (t) => {
  const page = await signIn(t, "DEVELOPER", `sessions/${box}/terminal`);
  await button(page, "Open a shell").press("Enter");
  const screen = page.frameLocator("iframe");
  await see(screen, "user@");
  await page.keyboard.type("seq 30000; printf '\\033[38;2;250;170;90m<i>%s\\033[m\\n' é$((6*7)); ls /; sleep 4242\n");
  await see(screen, "<i>é42");
  await screenshots(page, "terminal");
  await page.keyboard.press("F6");
  await button(page, "New shell").and(page.locator(":focus")).waitFor();
  assert.equal(await page.frames()[1].evaluate(() => origin), "null");

  await link(page, "Details").click();
  await link(page, "Terminal").click();
  await see(screen, "<i>é42");
  const sleeping = () => sh(box, "pgrep -cx sleep || true");
  await eventually(async () => assert.equal(await sleeping(), "1"));
  await go(page, "sessions");
  await eventually(async () => assert.equal(await sleeping(), "0"));
});

test("files are browsed, read, downloaded and uploaded, whatever their names", async (t) => {
  await sh(box, `mkdir -p odd; cd odd; echo '<script>alert(1)</script>' > '<u>a?b#c%41.html'; echo raw > "$(printf 'x\\377\\342\\200\\256')"`);
  const page = await signIn(t, "DEVELOPER", `sessions/${box}/files`);
  await link(page, "odd").waitFor();
  await screenshots(page, "files");
  await link(page, "odd").click();
  await link(page, "x\ufffd\\u{202e}").click();
  await see(page.locator("pre"), "raw");
  await page.goBack();
  await link(page, "<u>a?b#c%41.html").click();
  await see(page.locator("pre"), "<script>alert(1)</script>");
  await screenshots(page, "file");

  await link(page, "odd").click();
  const buffer = Buffer.from(Array.from({ length: 700_000 }, (_, i) => i % 251));
  const chooser = page.waitForEvent("filechooser");
  await button(page, "Upload").click();
  await (await chooser).setFiles({ name: "é & +.bin", mimeType: "text/html", buffer });
  await confirm(page, "Upload");
  await link(page, "é & +.bin").click();
  await see(page, "This file is not text");
  const download = page.waitForEvent("download");
  await button(page, "Download").click();
  assert.ok(buffer.equals(await readFile(await (await download).path())));

  await go(page, `sessions/${box}/files?path=/root`);
  await see(page.getByRole("alert"), /permission denied/i);
});

test("the egress log shows what was denied", async (t) => {
  const page = await signIn(t, "VIEWER", `sessions/${box}/egress`);
  await sh(box, "getent hosts first.invalid || true; getent hosts second.invalid || true");
  await page.getByRole("row").nth(1).filter({ hasText: /Denied.*second\.invalid/ }).waitFor();
  await link(page.getByRole("navigation", { name: "Main" }), "Egress").click();
  await link(page, "box").first().waitFor();
  await screenshots(page, "egress");
  await page.getByLabel("Host").fill("first.invalid");
  await page.getByText("second.invalid").first().waitFor({ state: "detached" });
  await see(page, "first.invalid");
});
