import assert from "node:assert/strict";
import { test } from "node:test";

import { box, button, coppice, go, link, newPage, origin, screenshots, see, signIn } from "./rig.mjs";

test("the link that `coppice up` prints signs the operator in, once", async (t) => {
  const page = await newPage(t);
  await page.goto(process.env.LINK_OF_UP);
  await see(page, "Admin in default");
  assert.equal(page.url(), `${origin}/#/sessions`);
  await link(page, "Nodes").click();
  await page.getByRole("row", { name: /Ready/ }).waitFor();
  await screenshots(page, "nodes");

  await page.getByLabel("Theme").selectOption("dark");
  await page.reload();
  await see(page, "Admin in default");
  assert.equal(await page.evaluate(() => getComputedStyle(document.body).backgroundColor), "rgb(15, 19, 17)");

  await button(page, "Sign out").click();
  await see(page, "You are signed out");
  await page.goto(process.env.LINK_OF_UP);
  await see(page, "This link has been used");
});

test("a pasted key is not kept, a viewer is offered no change, and signing out revokes", async (t) => {
  const page = await newPage(t);
  await go(page, `sessions/${box}/details`);
  await page.getByLabel("API key").fill("cpk_wröng");
  await screenshots(page, "sign-in");
  await page.keyboard.press("Enter");
  await page.getByRole("alert").waitFor();
  await page.getByLabel("API key").fill(` ${process.env.VIEWER} `);
  await page.keyboard.press("Enter");
  await see(page, "note=<img src=x>");
  await see(page.getByRole("table"), "Created");
  await screenshots(page, "details");
  assert.equal(await page.getByRole("main").getByRole("button").count(), 0);
  assert.equal(await link(page, "Terminal").or(link(page, "Nodes")).count(), 0);

  const kept = await page.evaluate(() => localStorage.getItem("coppice.key"));
  assert.notEqual(kept, process.env.VIEWER);
  const status = (method, key) => page.evaluate(async ([method, key, session]) =>
    (await fetch(`api/${method}`, { method: "POST", headers: key ? { Authorization: `Bearer ${key}` } : {}, body: JSON.stringify({ session }) })).status, [method, key, box]);
  assert.equal(await status("SessionService/GetSession", kept), 200);
  assert.equal(await status("SessionService/PauseSession", kept), 403);
  assert.equal(await status("SessionService/GetSession", ""), 401, "the edge's own key must not stand in");
  assert.equal(await status("FileService/WriteFile", kept), 501);
  await button(page, "Sign out").click();
  await page.getByLabel("API key").waitFor();
  assert.equal(await status("SessionService/GetSession", kept), 401);
});

test("another organisation sees nothing, and a link does not replace a sign-in without asking", async (t) => {
  const page = await signIn(t, "STRANGER");
  await see(page, "No sessions yet");
  await screenshots(page, "empty");
  await go(page, `sessions/${box}`);
  await see(page, "There is no such session");

  await page.goto(await coppice("VIEWER", "console"));
  await button(page.getByRole("dialog"), "Sign in").waitFor();
  await see(page, "No sessions yet");
  await button(page.getByRole("dialog"), "Sign in").click();
  await link(page, "box").waitFor();
});
