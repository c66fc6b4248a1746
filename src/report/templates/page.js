"use strict";
const dialog = document.querySelector("dialog");
const MAX_CLICK_DISTANCE_PX = 8;
const COPY_STATUS_MS = 2000;
let lastPointerDown = null;

function sortByColumn(header) {
  const direction = header.ariaSort === "ascending" ? -1 : 1;
  for (const sibling of header.parentNode.cells) sibling.ariaSort = null;
  header.ariaSort = direction > 0 ? "ascending" : "descending";
  const body = header.closest("table").tBodies[0];
  const rows = Array.from(body.rows, (row) => {
    const cell = row.cells[header.cellIndex];
    return { row, key: Number(cell.dataset.key), text: cell.textContent };
  });
  const collator = new Intl.Collator("en", { numeric: true });
  // A failed point has no metrics, and sorts last in either direction.
  rows.sort((a, b) => !a.text - !b.text || direction * (a.key - b.key || collator.compare(a.text, b.text)));
  body.replaceChildren(...rows.map(({ row }) => row));
}

// The URL fragment identifies the open detail, so that links can target it and Back closes it.
function openDetail(pointNumber) {
  location.hash = `point-${pointNumber}`;
}

function findDetailFromHash() {
  return document.getElementById(`detail-${/^#point-(\d+)$/.exec(location.hash)?.[1]}`);
}

function showDetailFromHash(isPageLoad) {
  // The state survives a reload, and records whether the previous history entry belongs to this page.
  history.replaceState(history.state ?? { hasPreviousEntry: !isPageLoad }, "");
  const detail = findDetailFromHash();
  if (!detail) return dialog.close();
  dialog.querySelector("article").replaceChildren(detail.content.cloneNode(true));
  if (!dialog.open) dialog.showModal();
}

/** Leaves the history entry of a closed detail, which would otherwise be a Back step with no effect. */
function leaveDetailEntry() {
  if (dialog.open || !findDetailFromHash()) return;
  if (history.state.hasPreviousEntry) history.back();
  else history.replaceState(history.state, "", location.pathname + location.search);
}

async function copyText(button) {
  const block = button.previousElementSibling;
  try {
    await navigator.clipboard.writeText(block.textContent);
    button.textContent = "Copied";
  } catch {
    // A page that is served over plain HTTP has no access to the clipboard.
    getSelection().selectAllChildren(block);
    button.textContent = "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), COPY_STATUS_MS);
}

/** Whether `click` ends a drag of the mouse. A click from the keyboard has a `detail` of 0. */
function isDragEnd(click) {
  if (click.detail === 0 || lastPointerDown?.pointerType !== "mouse") return false;
  const distance = Math.hypot(click.clientX - lastPointerDown.clientX, click.clientY - lastPointerDown.clientY);
  return distance > (getSelection().isCollapsed ? MAX_CLICK_DISTANCE_PX : 1.5);
}

/** The dialog is also the target of events on its scroll bar, and on its backdrop. */
function isOnBackdrop({ target, clientX, clientY }) {
  const { left, right, top, bottom } = dialog.getBoundingClientRect();
  return target === dialog && (clientX < left || clientX > right || clientY < top || clientY > bottom);
}

addEventListener("pointerdown", (event) => (lastPointerDown = event));
addEventListener("click", (event) => {
  const { target } = event;
  if (isDragEnd(event) || target.closest("a")) return;
  const header = target.closest("#points th");
  const row = target.closest("tr[data-point]");
  if (header) sortByColumn(header);
  else if (row) openDetail(row.dataset.point);
  else if (target.matches("[data-copy]")) copyText(target);
  // The second click of a double click on a row can land on the backdrop.
  else if (event.detail === 1 && isOnBackdrop(event) && isOnBackdrop(lastPointerDown)) dialog.close();
});
addEventListener("hashchange", () => showDetailFromHash(false));
dialog.addEventListener("close", leaveDetailEntry);
showDetailFromHash(true);
