// Reads the values of plots by mouse, touch and keyboard, and downloads plots. It follows page.js in one script.
const readout = document.querySelector("#readout");
const highlight = document.querySelector("#highlight");
const MAX_MOUSE_DISTANCE_PX = 6;
const MAX_TOUCH_DISTANCE_PX = 40;
const PNG_SCALE = 2;
/** The plot and the mark index whose value is shown, or null. */
let selectedMark = null;

/** The marks of whichever of the desktop and the mobile SVG is displayed. */
function listMarks(plot) {
  return [...[...plot.children].find((variant) => variant.checkVisibility()).querySelectorAll("g")];
}

/** Only the desktop SVG has titles and point numbers. Both have the same marks in the same order. */
function getMarkData({ plot, index }) {
  const mark = plot.querySelectorAll(".desktop g")[index];
  return { text: mark.querySelector("title").textContent, pointNumber: mark.dataset.point };
}

/** The index of the mark with the lowest distance, or -1 if none has a finite one. Later marks are on top. */
function findNearestMark(plot, measureDistance) {
  const distances = listMarks(plot).map((mark) => measureDistance(mark.getBoundingClientRect()));
  const minDistance = distances.reduce((left, right) => Math.min(left, right), Infinity);
  return minDistance < Infinity ? distances.lastIndexOf(minDistance) : -1;
}

function findMarkAt(plot, { clientX: x, clientY: y }, maxDistance) {
  return findNearestMark(plot, ({ left, right, top, bottom }) => {
    const distance = Math.hypot(Math.max(left - x, 0, x - right), Math.max(top - y, 0, y - bottom));
    return distance <= maxDistance ? distance : Infinity;
  });
}

/** The nearest mark below the selected one if `direction` is 1, or above it if -1. */
function findVerticalNeighbor({ plot, index }, direction) {
  const getCenter = ({ x, y, width, height }) => [x + width / 2, y + height / 2];
  const [originX, originY] = getCenter(listMarks(plot)[index].getBoundingClientRect());
  const neighborIndex = findNearestMark(plot, (box) => {
    const [x, y] = getCenter(box);
    return (y - originY) * direction > 1 ? Math.abs(y - originY) + 4 * Math.abs(x - originX) : Infinity;
  });
  return neighborIndex < 0 ? index : neighborIndex;
}

function hideReadout() {
  selectedMark = null;
  readout.hidden = highlight.hidden = true;
}

/** Shows the value of a mark beside `pointer`, or without one in a bar at the bottom of the viewport. */
function showReadout(plot, index, pointer) {
  if (index < 0) return hideReadout();
  selectedMark = { plot, index };
  const { text, pointNumber } = getMarkData(selectedMark);
  readout.hidden = highlight.hidden = false;
  readout.classList.toggle("docked", !pointer);
  readout.querySelector("output").textContent = text;
  const link = readout.querySelector("a");
  link.hidden = !document.getElementById(`detail-${pointNumber}`);
  link.hash = `point-${pointNumber}`;
  const { x, y, width, height } = listMarks(plot)[index].getBoundingClientRect();
  highlight.style.cssText = `left:${x + scrollX}px;top:${y + scrollY}px;width:${width}px;height:${height}px`;
  readout.style.cssText = "";
  if (!pointer) return highlight.scrollIntoView({ block: "nearest" });
  const left = Math.min(pointer.clientX + 12, document.documentElement.clientWidth - readout.offsetWidth - 4);
  const top = Math.min(pointer.clientY + 16, innerHeight - readout.offsetHeight - 4);
  readout.style.cssText = `left:${left}px;top:${top}px`;
}

function selectAdjacentMark(offset) {
  const { plot, index } = selectedMark;
  showReadout(plot, Math.min(Math.max(index + offset, 0), listMarks(plot).length - 1));
}

function openSelectedDetail() {
  if (selectedMark && !readout.querySelector("a").hidden) openDetail(getMarkData(selectedMark).pointNumber);
}

function handlePlotKey(plot, event) {
  const markCount = listMarks(plot).length;
  const actions = {
    ArrowLeft: () => selectAdjacentMark(-1),
    ArrowRight: () => selectAdjacentMark(1),
    ArrowUp: () => showReadout(plot, findVerticalNeighbor(selectedMark, -1)),
    ArrowDown: () => showReadout(plot, findVerticalNeighbor(selectedMark, 1)),
    Home: () => showReadout(plot, 0),
    End: () => showReadout(plot, markCount - 1),
    Enter: openSelectedDetail,
    Escape: hideReadout,
  };
  const action = actions[event.key];
  if (!action || markCount === 0 || event.altKey || event.ctrlKey || event.metaKey) return;
  // Without a selected mark, the vertical keys scroll the page as usual.
  const isSelected = selectedMark?.plot === plot;
  if (!isSelected && !["ArrowLeft", "ArrowRight"].includes(event.key)) return;
  event.preventDefault();
  if (isSelected) action();
  else showReadout(plot, 0);
}

async function renderPng(svgText) {
  const image = new Image();
  image.src = `data:image/svg+xml,${encodeURIComponent(svgText)}`;
  await image.decode();
  const canvas = new OffscreenCanvas(image.width * PNG_SCALE, image.height * PNG_SCALE);
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  return canvas.convertToBlob();
}

/** Builds the file from the page itself, so that a copy of index.html needs no other file. */
async function downloadPlot(figure, extension) {
  const svgText = new XMLSerializer().serializeToString(figure.querySelector(".desktop svg"));
  const createBlob = {
    svg: () => new Blob([svgText], { type: "image/svg+xml" }),
    png: () => renderPng(svgText),
    csv: () => new Blob([figure.dataset.csv], { type: "text/csv" }),
  }[extension];
  const href = URL.createObjectURL(await createBlob());
  Object.assign(document.createElement("a"), { href, download: `${figure.id}.${extension}` }).click();
}

for (const figure of document.querySelectorAll("figure")) {
  const plot = figure.querySelector(".plot");
  plot.addEventListener("pointermove", (event) => {
    if (event.pointerType !== "mouse") return;
    showReadout(plot, findMarkAt(plot, event, MAX_MOUSE_DISTANCE_PX), event);
    plot.style.cursor = selectedMark && !readout.querySelector("a").hidden ? "pointer" : "";
  });
  plot.addEventListener("pointerleave", () => readout.matches(".docked") || hideReadout());
  plot.addEventListener("click", (event) => {
    if (lastPointerDown?.pointerType !== "mouse") {
      showReadout(plot, findMarkAt(plot, event, MAX_TOUCH_DISTANCE_PX));
    } else if (!isDragEnd(event)) {
      showReadout(plot, findMarkAt(plot, event, MAX_MOUSE_DISTANCE_PX), event);
      openSelectedDetail();
    }
  });
  plot.addEventListener("keydown", (event) => handlePlotKey(plot, event));
  plot.addEventListener("keyup", ({ key }) => key === "Tab" && listMarks(plot).length > 0 && showReadout(plot, 0));
  for (const button of figure.querySelectorAll("[data-download]")) {
    button.addEventListener("click", () => downloadPlot(figure, button.dataset.download));
  }
}
for (const button of readout.querySelectorAll("[data-offset]")) {
  button.addEventListener("click", () => selectAdjacentMark(Number(button.dataset.offset)));
}
for (const type of ["focusin", "pointerdown"]) {
  addEventListener(type, ({ target }) => readout.contains(target) || selectedMark?.plot.contains(target) || hideReadout());
}
addEventListener("scroll", () => readout.matches(".docked") || hideReadout());
// The readout's position is stale once the width, and so the scale of the plots, has changed.
matchMedia("(orientation: portrait)").addEventListener("change", hideReadout);
