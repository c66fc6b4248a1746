// The table, the detail that each row opens, and the browser's history.
import assert from "node:assert/strict";
import { clickElement, getText, isDetailOpen, scrollToElement, testReport, waitForFrames, waitUntil } from "./support.mjs";

const CELL = "#points tbody td:nth-child(3)";

function waitForHash(page, expectedHash) {
  return waitUntil(`the fragment is "${expectedHash}"`, async () => (await page.evaluate(() => location.hash)) === expectedHash);
}

async function dragMouse(page, [startX, startY], [endX, endY]) {
  await page.mouse.move(Math.round(startX), Math.round(startY));
  await page.mouse.down();
  await page.mouse.move(Math.round(endX), Math.round(endY), { steps: 3 });
  await page.mouse.up();
  await waitForFrames();
}

for (const report of ["awkward-names", "applications"]) {
  testReport("sorts by a column, with empty cells last", { report }, async (page) => {
    const columnIndex = await page.$$eval("#points th", (cells) => cells.findIndex((cell) => cell.textContent === "Disk spill"));
    const getSortKeys = () => page.$$eval(`#points td:nth-child(${columnIndex + 1})`, (cells) => cells.map((cell) => cell.dataset.key ?? ""));
    const initialKeys = await getSortKeys();
    const sortedKeys = initialKeys.filter(Boolean).sort((a, b) => a - b);
    const emptyKeys = initialKeys.filter((key) => !key);
    await clickElement("#points th", columnIndex);
    assert.deepEqual(await getSortKeys(), [...sortedKeys, ...emptyKeys]);
    await clickElement("#points th", columnIndex);
    assert.deepEqual(await getSortKeys(), [...sortedKeys.toReversed(), ...emptyKeys]);
  });

  testReport("closing a detail leaves no Back step", { report }, async (page) => {
    await clickElement('nav a[href="#table"]');
    const closeActions = [
      () => clickElement("dialog form button"),
      () => page.keyboard.press("Escape"),
      () => page.mouse.click(4, 4),
      () => page.evaluate(() => history.back()),
    ];
    for (const [index, closeDetail] of closeActions.entries()) {
      await clickElement(index % 2 ? CELL : "#points td a", index);
      await waitForHash(page, `#point-${index + 1}`);
      await waitUntil("the detail is open", isDetailOpen);
      await closeDetail();
      await waitForHash(page, "#table");
      await waitUntil("the detail is closed", async () => !(await isDetailOpen()));
    }
    await page.evaluate(() => history.back());
    await waitForHash(page, "");
  });
}

testReport("closing a linked detail stays on the page", { report: "twenty", fragment: "#point-7" }, async (page) => {
  assert.match(await getText("dialog[open]"), /Operators\s+Tasks/);
  await clickElement("dialog form button");
  await waitForHash(page, "");
  assert.equal(await getText("h1"), "sort-shuffle");
});

testReport("selecting text neither opens nor closes a detail", { report: "twenty" }, async (page) => {
  const getSelectedText = () => page.evaluate(() => getSelection().toString());
  const cell = await scrollToElement(CELL, 2);
  await dragMouse(page, [cell.left + 10, cell.centerY], [cell.left + 300, cell.centerY]);
  assert.notEqual(await getSelectedText(), "");
  assert.equal(await isDetailOpen(), false);

  // The second click lands on the backdrop.
  await clickElement("#points tbody td:last-child", 2, { count: 2 });
  await waitUntil("the detail is open", isDetailOpen);
  const heading = await scrollToElement("dialog h2");
  await dragMouse(page, [heading.left + 200, heading.centerY], [4, heading.centerY]);
  assert.notEqual(await getSelectedText(), "");
  assert.equal(await isDetailOpen(), true);
});

for (const [report, fragment, scope] of [["twenty", "", ".finding"], ["log", "", ".ranked"], ["applications", "#point-1", "dialog"]]) {
  testReport("copies settings", { report, fragment }, async (page) => {
    const expectedText = await page.$eval(`${scope} .copyable pre`, (block) => block.textContent);
    assert.match(expectedText, /^spark\.\S+=/);
    await clickElement(`${scope} [data-copy]`);
    await waitUntil("the text is copied", async () => (await getText(`${scope} [data-copy]`)) === "Copied");
    await page.$eval(scope, (parent) => parent.appendChild(document.createElement("textarea")).focus());
    await page.keyboard.down("Control");
    await page.keyboard.press("v");
    await page.keyboard.up("Control");
    assert.equal(await page.$eval("textarea", (field) => field.value), expectedText);
  });
}
