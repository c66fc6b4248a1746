// The layout of every report on a desktop, on a phone and on paper.
import assert from "node:assert/strict";
import { readdirSync } from "node:fs";
import { DESKTOP, PHONE, clickElement, reportDirectory, testReport } from "./support.mjs";

/** A4 portrait less margins of 15 mm, in CSS pixels. */
const PAPER = { width: 680, height: 1000 };

/** Runs in the page. Returns an error for each title above two lines, and each label that is clipped or overlaps another. */
function findPlotErrors() {
  const errors = [];
  for (const figure of document.querySelectorAll("figure")) figure.style.contentVisibility = "visible";
  for (const svg of document.querySelectorAll("figure svg")) {
    const plotBox = svg.getBoundingClientRect();
    if (plotBox.width === 0) continue;
    const addError = (text) => errors.push(`${svg.closest("figure").id}: ${text}`);
    const texts = [...svg.querySelectorAll("text")];
    const titleLineCount = texts.findIndex((text) => text.getAttribute("font-size") !== texts[0].getAttribute("font-size"));
    if (![1, 2].includes(titleLineCount)) addError(`the title has ${titleLineCount} lines`);
    const labels = texts.map((text) => [text.textContent, text.getBoundingClientRect()]);
    labels.forEach(([text, box], index) => {
      if (box.left < plotBox.left || box.right > plotBox.right || box.top < plotBox.top || box.bottom > plotBox.bottom) {
        addError(`"${text}" is clipped`);
      }
      for (const [otherText, otherBox] of labels.slice(0, index)) {
        const overlapWidth = Math.min(box.right, otherBox.right) - Math.max(box.left, otherBox.left);
        const overlapHeight = Math.min(box.bottom, otherBox.bottom) - Math.max(box.top, otherBox.top);
        // A label's bounding box is slightly taller than its glyphs.
        if (overlapWidth > 0.5 && overlapHeight > 2) addError(`"${text}" overlaps "${otherText}"`);
      }
    });
  }
  return errors;
}

/** Runs in the page. WebDriver BiDi cannot emulate print media, so this swaps the media types of the page's rules. */
function applyPrintRules() {
  for (const { media } of [...document.styleSheets].flatMap((sheet) => [...sheet.cssRules]).filter((rule) => rule.media)) {
    media.mediaText = media.mediaText.replace(/screen|print/, (type) => (type === "print" ? "screen" : "print"));
  }
}

/** Runs in the page. Returns the start of the text of each element that is wider than the paper or hides part of its content. */
function findClippedElements() {
  const isClipped = (element) =>
    element.getBoundingClientRect().right > document.documentElement.clientWidth + 1 ||
    (getComputedStyle(element).overflowY !== "visible" && element.scrollHeight > element.clientHeight + 1) ||
    element.scrollWidth > element.clientWidth + 1;
  const elements = [...document.querySelectorAll("table, .scroll, pre, figure, section, dialog")];
  return elements.filter(isClipped).map((element) => element.textContent.slice(0, 60));
}

for (const report of readdirSync(reportDirectory)) {
  testReport("fits a desktop, a phone and paper", { report }, async (page) => {
    assert.equal(await page.$$eval("script", (scripts) => scripts.length), 1, "a name was not HTML-escaped");
    for (const viewport of [DESKTOP, PHONE]) {
      await page.setViewport(viewport);
      assert.deepEqual(await page.evaluate(findPlotErrors), []);
      assert.ok(await page.$eval("html", (root) => root.scrollWidth <= root.clientWidth), `overflows ${viewport.width} px`);
    }
    await page.setViewport(PAPER);
    await page.evaluate(applyPrintRules);
    assert.deepEqual(await page.evaluate(findClippedElements), []);
  });
}

for (const report of ["twenty", "applications"]) {
  testReport("a detail fits a phone and paper", { report, viewport: PHONE, fragment: "#point-1" }, async (page) => {
    assert.ok(await page.$eval("dialog", (dialog) => dialog.open && dialog.scrollWidth <= dialog.clientWidth));
    await page.setViewport(PAPER);
    await page.evaluate(applyPrintRules);
    assert.deepEqual(await page.evaluate(findClippedElements), []);
  });
}

for (const report of ["twenty", "run", "applications"]) {
  testReport("links to the table from the top", { report, viewport: PHONE }, async (page) => {
    const isInViewport = (element) => element.getBoundingClientRect().top >= 0 && element.getBoundingClientRect().top < innerHeight;
    assert.ok(await page.$eval('nav a[href="#table"]', isInViewport));
    await clickElement('nav a[href="#table"]');
    assert.ok(await page.$eval("#table ~ .scroll table", isInViewport));
  });
}
