// The findings of event logs, on the pages of one, two and many applications.
import assert from "node:assert/strict";
import { clickElement, getText, isDetailOpen, testReport, waitUntil } from "./support.mjs";

testReport("opens with findings, plans and the usage of each query", { report: "log" }, async () => {
  assert.match(await getText(".finding .headline"), /comments-by-part spilled most, 220 MiB in stages 15 and 17/);
  assert.match(await getText("#queries"), /Query plans.*comments-by-part.*Queries.*Operators/s);
});

testReport("the timeline labels the stage of the first finding", { report: "log" }, async (page) => {
  const [stageId] = /(?<=stages? )\d+/.exec(await getText(".ranked > li"));
  for (const variant of [".desktop", ".mobile"]) {
    const labels = await page.$$eval(`#task-timeline ${variant} text`, (texts) => texts.map((text) => text.textContent));
    assert.ok(labels.some((label) => new RegExp(`^stages? [^:]*\\b${stageId}\\b[^:]*: `).test(label)), `${variant}: ${labels}`);
  }
});

testReport("shows the settings that differ", { report: "two-logs" }, async () => {
  assert.match(await getText("main"), /Settings that differ.*spark\.sql\.shuffle\.partitions/s);
});

testReport("a row leads to the findings of its application", { report: "applications" }, async (page) => {
  const firstFinding = await getText("#points tbody td:last-child");
  assert.notEqual(firstFinding, "");
  await clickElement("#points tbody td:nth-child(2)");
  await waitUntil("the detail is open", isDetailOpen);
  assert.equal(await getText("dialog .ranked strong"), firstFinding);
});
