// Builds elements and formats figures. Strings only ever become text nodes, never markup.

export const UNKNOWN = "–";

export function el(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.flat().filter((child) => child != null));
  return element;
}

export const pill = (tone, text) => el("span", `pill ${tone}`, text);

/** Text of any length, in a cell of bounded width. */
export function clipped(text, className = "") {
  const element = el("span", `clip ${className}`, text || UNKNOWN);
  element.title = text ?? "";
  return element;
}

export function bar(tone, share) {
  const element = el("span", tone);
  element.style.width = `${100 * Math.min(share, 1)}%`;
  return element;
}

/** A column is `[title, className, item => content]`. */
export function row(columns, item, className = "") {
  return el("tr", className, columns.map(([, kind, content]) => el("td", kind, content(item))));
}

export function wideRow(columns, className, ...children) {
  const cell = el("td", "", ...children);
  cell.colSpan = columns.length;
  return el("tr", className, cell);
}

export function table(columns, rows) {
  const titles = el("tr", "", columns.map(([title, kind]) => el("th", kind, title)));
  return el("table", "", el("thead", "", titles), el("tbody", "", rows));
}

export const count = (n) => (n == null ? UNKNOWN : Math.round(n).toLocaleString("en"));
export const percent = (share) => (share == null ? UNKNOWN : `${Math.round(100 * share)}%`);
export const words = (name) => name.replaceAll("_", " ");
export const target = ({ endpoint, rank }) => (rank == null ? endpoint : `${endpoint} rank ${rank}`);

export function duration(ms) {
  if (ms == null) return UNKNOWN;
  if (ms < 1e3) return `${Math.round(ms)} ms`;
  if (ms < 120e3) return `${+(ms / 1e3).toFixed(1)} s`;
  return ms < 7200e3 ? `${Math.round(ms / 60e3)} min` : `${Math.round(ms / 3600e3)} h`;
}
