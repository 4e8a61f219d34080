import assert from "node:assert/strict";
import { writeFile } from "node:fs/promises";
import { test } from "node:test";

import { button, confirm, coppice, link, screenshots, see, sh, signIn } from "./rig.mjs";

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
