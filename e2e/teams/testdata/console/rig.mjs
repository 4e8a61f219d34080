import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { createRequire } from "node:module";
import { after } from "node:test";
import { promisify } from "node:util";

const { chromium } = createRequire(new URL("../../../../.tools/npm/console/", import.meta.url))("playwright-core");
const timeout = 180_000 * Number(process.env.COPPICE_TEST_TIMEOUT_SCALE ?? 1);
const desktop = { width: 1280, height: 800 };

const browser = await chromium.launch({
  executablePath: process.env.CHROMIUM,
  args: ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync"],
});
after(() => browser.close());

/** Runs the command line with the key in the variable `who`. */
export async function coppice(who, ...args) {
  const { stdout } = await promisify(execFile)(process.env.COPPICE, args, { env: { ...process.env, COPPICE_API_KEY: process.env[who] } });
  return stdout.trim();
}

export const sh = (session, script) => coppice("DEVELOPER", "exec", session, "--", "sh", "-ec", script);
export const inspect = async (session) => JSON.parse(await coppice("DEVELOPER", "inspect", "--json", session));
export const origin = new URL(process.env.LINK_OF_UP).origin;

/** The session that tests share. It takes no automatic snapshots. */
export const box = await coppice("DEVELOPER", "create", "--name", "box", "--disk-every", "never", "--full-every", "never", "--public-port", "8000", "--label", "note=<img src=x>");

/** A new browser profile. The test fails if the console throws, breaks its own policy or asks another origin for anything. */
export async function newPage(t) {
  const context = await browser.newContext({ viewport: desktop, locale: "en-GB" });
  context.setDefaultTimeout(timeout);
  const page = await context.newPage();
  const faults = [];
  page.on("pageerror", (error) => faults.push(error.stack));
  page.on("console", (message) => /Content Security Policy|Trusted/.test(message.text()) && faults.push(message.text()));
  page.on("request", (request) => new URL(request.url()).origin === origin || faults.push(request.url()));
  t.after(async () => {
    if (!t.passed) t.diagnostic(await page.locator("body").innerText());
    await context.close();
    assert.deepEqual(faults, []);
  });
  return page;
}

export async function signIn(t, who, path = "sessions") {
  const page = await newPage(t);
  await page.goto(await coppice(who, "console"));
  await button(page, "Sign out").waitFor();
  await go(page, path);
  return page;
}

export const go = (page, path) => page.goto(`${origin}/#/${path}`);
export const button = (within, name) => within.getByRole("button", { name, exact: true });
export const link = (within, name) => within.getByRole("link", { name, exact: true });
export const see = (within, text) => within.getByText(text).first().waitFor();

/** Presses a dialog's button, and waits until that has worked. */
export async function confirm(page, verb) {
  await button(page.getByRole("dialog"), verb).click();
  await page.getByRole("dialog").waitFor({ state: "detached" });
}

export async function eventually(check) {
  for (const end = Date.now() + timeout; ; await new Promise((resolve) => setTimeout(resolve, 100))) {
    try {
      return await check();
    } catch (error) {
      if (Date.now() > end) throw error;
    }
  }
}

export async function screenshots(page, name) {
  const directory = process.env.COPPICE_TEST_SCREENSHOTS;
  if (!directory) return;
  for (const [look, colorScheme, size] of [["narrow", "light", { width: 390, height: 800 }], ["dark", "dark", desktop], ["light", "light", desktop]]) {
    await page.emulateMedia({ colorScheme });
    await page.setViewportSize(size);
    await page.screenshot({ path: `${directory}/${name}-${look}.png`, fullPage: true });
  }
}
