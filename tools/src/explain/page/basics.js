// The facts, and the means to turn them into elements. Strings only ever become text nodes or attribute values.
"use strict";

const facts = JSON.parse(document.getElementById("facts").textContent);

/**
 * Attributes named `on...` are listeners. Children may be nested lists, and those that are null or false are left out.
 */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== null && value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child !== null && child !== false));
  return element;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const largest = (items, value) => items.reduce((most, item) => Math.max(most, value(item)), 0);
const range = (length) => Array.from({ length }, (_, index) => index);

/** Three digits, in the largest of `units` that leaves a whole one. Each is a thousand of the one before. */
function scaled(value, units) {
  const rounded = Number(value.toPrecision(3));
  const power = Math.max(0, Math.min(units.length - 1, Math.floor(Math.log10(rounded) / 3)));
  return `${Number((rounded / 1000 ** power).toPrecision(3))} ${units[power]}`;
}

const bytes = (value) => scaled(value, ["B", "kB", "MB", "GB", "TB", "PB"]);
const operations = (value) => scaled(value, ["op", "kop", "Mop", "Gop", "Top", "Pop"]);
const duration = (seconds) => scaled(seconds * 1e9, ["ns", "µs", "ms", "s"]);
const percent = (share) => `${(100 * share).toFixed(share < 0.0995 ? 1 : 0)}%`;
const counted = (count, noun, plural = `${noun}s`) => `${count} ${count === 1 ? noun : plural}`;

/** What the reader has chosen. It lies in the address, so that links and the back button work. */
const chosen = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** The address with these `changes`. A null removes its key. */
function address(changes) {
  const entries = Object.entries({ ...chosen(), ...changes }).filter(([, value]) => value !== null);
  return `#${new URLSearchParams(entries)}`;
}

const link = (changes, isCurrent, ...children) =>
  html("a", { href: address(changes), "aria-current": isCurrent && "true" }, children);

/** The one of `items` whose name the address has under `key`, or `usual` if it has none. It may be undefined. */
const pick = (key, items, nameOf, usual) =>
  chosen()[key] === undefined ? usual : items.find((item) => nameOf(item) === chosen()[key]);

/** Says that `owner` lacks the thing of this `kind` that the address names under `key`. */
const absent = (kind, key, owner, ...more) =>
  html(
    "p",
    { class: "absent" },
    `${owner} has no ${kind} `,
    html("code", {}, chosen()[key]),
    ".",
    more,
    " ",
    link({ [key]: null }, false, "Show another."),
  );

const note = (...children) => html("p", { class: "note" }, children);

/** The first `textColumns` are flush left, and the rest, which hold numbers, flush right. */
function table(name, headings, rows, textColumns = 1) {
  const row = (tag) => (cells) =>
    html(
      "tr",
      {},
      cells.map((cell, column) => html(tag, { class: column >= textColumns && "number" }, cell)),
    );
  return html("table", { class: name }, html("thead", {}, row("th")(headings)), html("tbody", {}, rows.map(row("td"))));
}

/** `text`, and beside it a bar that fills this `share` of its room. */
const bar = (share, text) =>
  html("span", { class: "bar" }, text, html("span", {}, html("span", { style: `width: ${100 * share}%` })));

const swatch = (attributes, text) => html("span", {}, html("i", attributes), text);

/** The part of an address that chooses `plan`. */
function placeOf(plan) {
  return { rows: plan.rows, entry: plan.entry === "main" ? null : plan.entry };
}
