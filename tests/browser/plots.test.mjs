// What plots state, how their values are read, and their downloads.
import assert from "node:assert/strict";
import { existsSync, readFileSync, readdirSync, statSync } from "node:fs";
import { join } from "node:path";
import {
  PHONE, clickElement, downloadDirectory, getText, isDetailOpen, reportDirectory, scrollToElement, testReport, waitUntil,
} from "./support.mjs";

const HEATMAP = "#disk-spill-heatmap";

/** The text of each label in the desktop SVG of each plot that matches `selector`. */
function listLabels(page, selector) {
  return page.$$eval(`${selector} .desktop`, (plots) => plots.map((plot) => Array.from(plot.querySelectorAll("text"), (text) => text.textContent)));
}

function listTooltips(page, selector) {
  return page.$$eval(`${selector} .desktop title`, (titles) => titles.map((title) => title.textContent));
}

testReport("each plot states its fixed settings", { report: "twenty" }, async (page) => {
  for (const labels of await listLabels(page, "figure")) assert.match(labels.join(" "), /Fixed: .*executor\.memory=512m.*tables\.events\.rows=/);
  const [heatmapLabels] = await listLabels(page, HEATMAP);
  assert.doesNotMatch(heatmapLabels.join(" ").split("Fixed:")[1], /memory\.fraction|shuffle\.partitions/);
});

testReport("each plot has the given title and states its caveat", { report: "what-if" }, async (page) => {
  assert.equal(await getText("h1"), "Next year's data");
  for (const labels of await listLabels(page, "figure")) {
    assert.equal(labels[0], "Next year's data");
    assert.match(labels.join(" "), /Fixed: .*data_scale=2.* Caveat: .*assumed/);
  }
});

testReport("panels share a scale", { report: "awkward-names" }, async (page) => {
  for (const id of ["pool-over-time", "partition-sizes", "disk-spill-by-spark-sql-shuffle-partitions"]) {
    const [labels] = await listLabels(page, `#${id}`);
    const tickCounts = Map.groupBy(labels.filter((label) => /^[\d.]+ \wiB$/.test(label)), String).values().map((ticks) => ticks.length);
    assert.equal(new Set(tickCounts).size, 1, `${id}: the panels have different ticks`);
  }
});

testReport("shows a value under the mouse, and opens its detail", { report: "twenty" }, async (page) => {
  const tooltips = await listTooltips(page, HEATMAP);
  const { centerX, centerY } = await scrollToElement(`${HEATMAP} .desktop g`, 6);
  await page.mouse.move(centerX, centerY, { steps: 2 });
  assert.equal(await getText("#readout:not([hidden]) output"), tooltips[6]);
  await page.mouse.click(centerX, centerY);
  await waitUntil("the detail is open", isDetailOpen);
  assert.ok((await getText("dialog h2")).startsWith(tooltips[6].split(":")[0]));
});

testReport("shows a tapped value on a phone", { report: "twenty", viewport: PHONE }, async (page) => {
  const tapElement = async (selector, index) => {
    const { centerX, centerY } = await scrollToElement(selector, index);
    await page.touchscreen.tap(centerX, centerY);
  };
  const waitForValue = (text) => waitUntil(`"${text}" is shown`, async () => (await getText("#readout")).startsWith(text));
  const tooltips = await listTooltips(page, HEATMAP);
  await tapElement(`${HEATMAP} .mobile g`, 6);
  await waitForValue(tooltips[6]);
  assert.equal(await isDetailOpen(), false);
  await tapElement('#readout [data-offset="1"]');
  await waitForValue(tooltips[7]);
  await tapElement("#readout a");
  await waitUntil("the detail is open", isDetailOpen);
});

testReport("shows values from the keyboard", { report: "twenty" }, async (page) => {
  const tooltips = await listTooltips(page, HEATMAP);
  await page.focus(".finding [data-copy]");
  // The heatmap has five columns.
  for (const [key, expectedIndex] of [["Tab", 0], ["ArrowRight", 1], ["ArrowDown", 6], ["ArrowLeft", 5], ["ArrowUp", 0], ["End", 19]]) {
    await page.keyboard.press(key);
    assert.equal(await getText("#readout:not([hidden]) output"), tooltips[expectedIndex], key);
  }
  await page.keyboard.press("Enter");
  await waitUntil("the detail is open", isDetailOpen);
});

for (const report of ["thousand", "log"]) {
  testReport("every plot has values at both widths", { report }, async (page) => {
    const markCounts = await page.$$eval("figure", (figures) =>
      figures.map((figure) => [figure.id, ...[".desktop g > title", ".mobile g"].map((selector) => figure.querySelectorAll(selector).length)]),
    );
    assert.notEqual(markCounts.length, 0);
    assert.deepEqual(markCounts.filter(([, desktopCount, mobileCount]) => desktopCount === 0 || desktopCount !== mobileCount), []);
  });
}

testReport("downloads a plot and its data from the page alone", { report: "awkward-names", viewport: PHONE }, async (page) => {
  const readOriginal = (name) => readFileSync(join(reportDirectory, "awkward-names", "plots", name));
  const downloadFile = async (extension) => {
    const path = join(downloadDirectory, `disk-spill-heatmap.${extension}`);
    await clickElement(`${HEATMAP} [data-download="${extension}"]`);
    await waitUntil(`${path} is downloaded`, () => existsSync(path) && statSync(path).size > 0);
    return readFileSync(path);
  };
  assert.deepEqual(await downloadFile("csv"), readOriginal("disk-spill-heatmap.csv"));
  // The first 24 bytes of a PNG end with its width and height.
  assert.deepEqual((await downloadFile("png")).subarray(0, 24), readOriginal("disk-spill-heatmap.png").subarray(0, 24));
  const svgTexts = [await downloadFile("svg"), readOriginal("disk-spill-heatmap.svg")].map(String);
  const isSameSvg = (texts) => texts.map((text) => new DOMParser().parseFromString(text, "image/svg+xml")).reduce((a, b) => a.isEqualNode(b));
  assert.ok(await page.evaluate(isSameSvg, svgTexts));
  for (const [id, csv] of await page.$$eval("figure", (figures) => figures.map((figure) => [figure.id, figure.dataset.csv]))) {
    assert.equal(csv, String(readOriginal(`${id}.csv`)));
  }
});

testReport("SVG files share no id or style in one document", { report: "run" }, async (page) => {
  const plotDirectory = join(reportDirectory, "twenty", "plots");
  const svgTexts = readdirSync(plotDirectory).filter((name) => name.endsWith(".svg")).map((name) => readFileSync(join(plotDirectory, name), "utf8"));
  await page.$eval("main", (main, html) => (main.innerHTML = html), svgTexts.join(""));
  assert.equal(await page.$$eval("main > svg", (plots) => plots.length), svgTexts.length);
  assert.equal(await page.$("main :is([id], style, script)"), null);
});
