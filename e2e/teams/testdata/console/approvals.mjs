import assert from "node:assert/strict";
import { writeFile } from "node:fs/promises";
import { test } from "node:test";

import { button, confirm, coppice, eventually, link, screenshots, see, sh, signIn } from "./rig.mjs";

test("an approver allows once, denies with a reason, and allows for the session", async (t) => {
  const policy = `${process.env.SCRATCH}/ask.rego`;
  await writeFile(policy, 'package coppice.ask\ndecision := {"verdict": "deny"}\ncommand_decision := {"verdict": "ask", "rule": "commands", "reason": "every command is asked about"}\n');
  await coppice("ADMIN", "policy", "set", "ask", policy);
  await coppice("DEVELOPER", "create", "--name", "careful", "--policy", "ask");
  const page = await signIn(t, "APPROVER", "approvals");
  await see(page, "Nothing is waiting");

  const allowed = sh("careful", "echo '<b>once</b>'");
  const denied = assert.rejects(sh("careful", "rm -rf project"), /not on a Friday/);
  await link(page, "Approvals 2").waitFor();
  const card = (text) => page.getByRole("article").filter({ hasText: text });
  await card("rm -rf project").waitFor();
  await card("<b>once</b>").waitFor();
  await screenshots(page, "approvals");
  await button(card("<b>once</b>"), "Approve once").press("Enter");
  assert.equal(await allowed, "<b>once</b>");
  await button(card("rm -rf project"), "Deny").click();
  await page.getByLabel("Reason").fill("not on a Friday");
  await confirm(page, "Deny");
  await denied;

  const lasting = sh("careful", "echo again");
  await button(card("echo again"), "Approve for the session").click();
  await confirm(page, "Approve");
  assert.equal(await lasting, "again");
  assert.equal(await sh("careful", "echo again"), "again");
  await link(page, "Approved").click();
  await see(card("echo again"), /By reviewer.*for the session/);
  await screenshots(page, "approved");
  await link(page, "Approvals").waitFor();
});

test("a sandbox's request is held in the inbox until it is approved, and an approval is withdrawn", async (t) => {
  await coppice("DEVELOPER", "create", "--name", "poster", "--policy", "@ask-before-write", "--allow", new URL(process.env.SINK).host);
  const post = (body) => sh("poster", `curl -sS -d '${body}' ${process.env.SINK}`);
  const page = await signIn(t, "APPROVER", "sessions/poster/egress");
  const first = post("<i>first</i> password=hunter2");
  await see(page, "1 request waits for approval");
  await page.getByRole("row", { name: /Held.*POST/ }).waitFor();
  await link(page, "Open the inbox").click();
  const card = (text) => page.getByRole("article").filter({ hasText: text });
  await button(card("<i>first</i> password=[secret]"), "Approve once").click();
  assert.equal(await first, "taken");

  // A hidden tab still counts the pending approvals.
  await eventually(async () => assert.equal(await page.title(), "Approvals · Coppice"));
  await page.clock.install();
  await page.addInitScript(() => Object.defineProperty(document, "hidden", { value: true, configurable: true }));
  await page.reload();
  await see(page, "Nothing is waiting");
  const second = post("second");
  await eventually(async () => {
    await page.clock.runFor(10_000);
    assert.equal(await page.title(), "(1) Approvals · Coppice");
  });
  await page.evaluate(() => delete document.hidden && document.dispatchEvent(new Event("visibilitychange")));
  await button(card("second"), "Approve for the session").click();
  await confirm(page, "Approve");
  assert.equal(await second, "taken");

  await link(page, "Approved").click();
  await button(card("second"), "Withdraw").click();
  await page.getByLabel("Reason").fill("enough");
  await confirm(page, "Withdraw");
  const third = post("third");
  await link(page, "Waiting").click();
  await button(card("third"), "Deny").click();
  await page.getByLabel("Reason").fill("no more");
  await confirm(page, "Deny");
  assert.match(await third, /approval-denied.*no more/);
});
