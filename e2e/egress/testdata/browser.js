// Runs Chromium, and passes each DevTools command that is posted to port 9000 on to its page.
const { spawn } = require("child_process");
const http = require("http");

const chromium = spawn("chromium", [
  "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
  "--disable-component-update", "--disable-sync", "--user-data-dir=profile", "--remote-debugging-pipe",
  // These only save time.
  "--no-startup-window", "--disable-extensions", "--disable-features=WebUIOmniboxPopup,WebUIOmniboxAimPopup",
], { stdio: ["ignore", "inherit", "inherit", "pipe", "pipe"] });
chromium.on("exit", () => process.exit(1));

const waiting = new Map();
let lastId = 0;
let unread = "";
chromium.stdio[4].setEncoding("utf8").on("data", (text) => {
  const messages = (unread + text).split("\0");
  unread = messages.pop();
  for (const message of messages.map((m) => JSON.parse(m))) waiting.get(message.id)?.(message.result ?? message);
});

const send = (command) => new Promise((resolve) => {
  waiting.set(++lastId, resolve);
  chromium.stdio[3].write(JSON.stringify({ id: lastId, ...command }) + "\0");
});

(async () => {
  const { targetId } = await send({ method: "Target.createTarget", params: { url: "about:blank" } });
  const { sessionId } = await send({ method: "Target.attachToTarget", params: { targetId, flatten: true } });
  http.createServer(async (request, response) => {
    let body = "";
    for await (const piece of request) body += piece;
    response.end(JSON.stringify(await send({ sessionId, ...JSON.parse(body) })));
  }).listen(9000, "127.0.0.1");
})();
