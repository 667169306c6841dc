"use strict";
// Numbers as text, and text into the page. All of the farm's text goes through textContent or an attribute,
// so none of it can become markup.

const $ = (selector, within = document) => within.querySelector(selector);
const sleep = (seconds) => new Promise((wake) => setTimeout(wake, seconds * 1000));
const copyOf = (template) => $(template).content.firstElementChild.cloneNode(true);
const sum = (items, field) => items.reduce((total, item) => total + item[field], 0);

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;
const brief = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const twoDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 2 }).format;
const perSecond = (rate) => (rate < 10 ? twoDigits(rate) : whole(rate));
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

function duration(seconds) {
  const [unit, size] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, s]) => seconds >= 2 * s) ?? ["s", 1];
  return `${Math.max(0, Math.floor(seconds / size))} ${unit}`;
}

function stepTime(seconds) {
  const [unit, scale] = seconds < 1e-3 ? ["µs", 1e6] : seconds < 1 ? ["ms", 1e3] : ["s", 1];
  return seconds > 0 && seconds < Infinity ? `${brief(seconds * scale)} ${unit}` : null;
}

// Only what has changed is written, so that a selection or an open log outlasts an update.
function fill(within, texts) {
  for (const [selector, value] of Object.entries(texts)) {
    const element = $(selector, within), text = String(value ?? "–");
    if (element.textContent !== text) element.textContent = text;
    element.classList.toggle("blank", value == null);
  }
}

// Gives `parent` one child for each item, and keeps the children that it has already.
function keepInStep(parent, items, keyOf, template, update) {
  const focused = parent.contains(document.activeElement) ? document.activeElement : null;
  const old = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  const wanted = items.map((item) => [item, old.get(keyOf(item)) ?? copyOf(template)]);
  items.forEach((item) => old.delete(keyOf(item)));
  old.forEach((child) => child.remove());
  wanted.forEach(([item, child], index) => {
    child.dataset.key = keyOf(item);
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
    update(child, item);
  });
  // An element loses the focus when it is moved, hidden or removed.
  if (focused) (focused.offsetParent ? focused : parent.closest("section")).focus({ preventScroll: true });
}
