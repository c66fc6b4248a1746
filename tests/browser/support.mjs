// Launches $BROWSER (chromium or firefox) from $BROWSER_PATH, and opens the reports under $REPORTS.
import assert from "node:assert/strict";
import { copyFileSync, mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { pathToFileURL } from "node:url";
import puppeteer from "puppeteer-core";

export const DESKTOP = { width: 1280, height: 800 };
export const PHONE = { width: 375, height: 700 };
export const reportDirectory = process.env.REPORTS;
export const downloadDirectory = mkdtempSync(join(tmpdir(), "spillbench-browser-"));
const TIMEOUT_MS = 60_000;

// Each browser has its background networking and telemetry off, and cannot resolve host names.
const launchOptions = {
  chromium: {
    browser: "chrome",
    pipe: true,
    downloadBehavior: { policy: "allow", downloadPath: downloadDirectory },
    args: [
      "--disable-gpu",
      "--disable-quic",
      "--disable-background-networking",
      "--disable-component-update",
      "--disable-domain-reliability",
      "--disable-breakpad",
      "--disable-sync",
      "--no-pings",
      "--no-proxy-server",
      "--host-resolver-rules=MAP * ~NOTFOUND",
      ...(process.getuid?.() === 0 ? ["--no-sandbox"] : []),
    ],
  },
  firefox: {
    browser: "firefox",
    // A release build ignores `services.settings.server` without MOZ_REMOTE_SETTINGS_DEVTOOLS.
    env: { ...process.env, MOZ_REMOTE_SETTINGS_DEVTOOLS: "1", MOZ_CRASHREPORTER_DISABLE: "1" },
    extraPrefsFirefox: {
      "app.normandy.enabled": false,
      "browser.download.dir": downloadDirectory,
      "browser.download.folderList": 2,
      "browser.download.alwaysOpenPanel": false,
      "browser.region.update.enabled": false,
      "browser.safebrowsing.downloads.remote.enabled": false,
      "datareporting.healthreport.uploadEnabled": false,
      "datareporting.policy.dataSubmissionEnabled": false,
      "datareporting.usage.uploadEnabled": false,
      "dom.push.connection.enabled": false,
      "extensions.systemAddon.update.enabled": false,
      "media.gmp-manager.updateEnabled": false,
      "network.captive-portal-service.enabled": false,
      "network.connectivity-service.enabled": false,
      "network.dns.disabled": true,
      "network.proxy.type": 0,
      "network.trr.mode": 5,
      "services.settings.server": "data:,#remote-settings-dummy/v1",
      "toolkit.telemetry.enabled": false,
      "toolkit.telemetry.unified": false,
    },
  },
}[process.env.BROWSER];

const browser = await puppeteer.launch({ ...launchOptions, executablePath: process.env.BROWSER_PATH });
const [page] = await browser.pages();
page.setDefaultTimeout(TIMEOUT_MS);
after(async () => {
  await browser.close();
  rmSync(downloadDirectory, { recursive: true });
});

const pageErrors = [];
page.on("console", (message) => pageErrors.push(`console: ${message.text()}`));
page.on("pageerror", (error) => pageErrors.push(`script: ${error}`));
page.on("request", (request) => /^(data:|blob:|file:.*\/index\.html)/.test(request.url()) || pageErrors.push(`request: ${request.url()}`));

/** Defines a test on a copy of the `index.html` of `report`, alone in a directory. A script error or a request fails it. */
export function testReport(name, { report, viewport = DESKTOP, fragment = "" }, checkPage) {
  test(`${process.env.BROWSER}: ${report}: ${name}`, async () => {
    const pagePath = join(mkdtempSync(join(downloadDirectory, "page-")), "index.html");
    copyFileSync(join(reportDirectory, report, "index.html"), pagePath);
    pageErrors.length = 0;
    await page.setViewport(viewport);
    await page.goto(pathToFileURL(pagePath).href + fragment);
    await checkPage(page);
    assert.deepEqual(pageErrors, []);
  });
}

export async function waitUntil(description, isReady) {
  const deadline = Date.now() + TIMEOUT_MS;
  while (!(await isReady())) {
    assert.ok(Date.now() < deadline, `timed out waiting until ${description}`);
    await sleep(20);
  }
}

/** Waits until the events that an action has queued, such as `hashchange`, are handled and painted. */
export function waitForFrames() {
  return page.evaluate(() => new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve))));
}

export function getText(selector) {
  return page.$eval(selector, (element) => element.innerText);
}

/** Scrolls to the element at `index` among the matches of `selector`, and returns its box in the viewport. */
export async function scrollToElement(selector, index = 0) {
  const element = await page.evaluateHandle((selector, index) => document.querySelectorAll(selector)[index], selector, index);
  await element.evaluate((element) => element.scrollIntoView({ block: "center" }));
  // An off-screen plot has an estimated height until it is painted.
  await waitForFrames();
  await element.evaluate((element) => element.scrollIntoView({ block: "center" }));
  await waitForFrames();
  const box = await element.evaluate((element) => element.getBoundingClientRect().toJSON());
  return { ...box, centerX: Math.round(box.x + box.width / 2), centerY: Math.round(box.y + box.height / 2) };
}

export async function clickElement(selector, index = 0, options = {}) {
  const { centerX, centerY } = await scrollToElement(selector, index);
  await page.mouse.click(centerX, centerY, options);
  await waitForFrames();
}

export function isDetailOpen() {
  return page.$eval("dialog", (dialog) => dialog.open);
}
