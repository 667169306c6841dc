"use strict";
// All of the farm's text reaches the page through textContent, so none of it can become markup.

const $ = (selector, within = document) => within.querySelector(selector);
const sleep = (seconds) => new Promise((wake) => setTimeout(wake, seconds * 1000));
const copyOf = (template) => $(template).content.firstElementChild.cloneNode(true);
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;
const brief = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;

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
  }
}

function keepInStep(parent, items, keyOf, template, update) {
  const old = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  const wanted = items.map((item) => [item, old.get(keyOf(item)) ?? copyOf(template)]);
  items.forEach((item) => old.delete(keyOf(item)));
  old.forEach((child) => child.remove());
  wanted.forEach(([item, child], index) => {
    child.dataset.key = keyOf(item);
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
    update(child, item);
  });
}

// The token. A URL's fragment is never sent, and we take it out of the address bar at once.

function takeTokenFromUrl() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token === null) return;
  sessionStorage.token = token;
  history.replaceState(null, "", location.pathname);
}

function get(path) {
  const bytes = String.fromCharCode(...new TextEncoder().encode(sessionStorage.token ?? ""));
  return fetch(path, { headers: { Authorization: `Bearer ${bytes}` }, signal: AbortSignal.timeout(20000) });
}

$("#login").onsubmit = (event) => {
  event.preventDefault();
  const text = $("#token").value.trim(), inUrl = text.match(/^farms?:\/\/(.+)@/);
  sessionStorage.token = inUrl ? decodeURIComponent(inUrl[1]) : text;
  $("#token").value = "";
  refresh();
};

function askForToken() {
  if (sessionStorage.token) fill(document, { "#hint": "The farm refused that token. Try another." });
  setHealth("locked", "locked");
  $("main").hidden = true;
  if ($("#login").hidden) {
    $("#login").hidden = false;
    $("#token").focus();
  }
}

// The farm

function setHealth(state, text) {
  $("#health").dataset.state = state;
  fill(document, { "#health": text });
  $("main").classList.toggle("stale", state === "down");
}

function show(farm, before) {
  const now = farm.started + farm.uptime, rate = farm.history.at(-1)?.[1] ?? 0;
  $("#login").hidden = true;
  $("main").hidden = false;
  $("#no-workers").hidden = farm.workers.length > 0;
  $("#no-crashes").hidden = farm.crashes.length > 0;
  document.title = `${brief(Math.round(rate))} steps/s · ${farm.address}`;
  setHealth(...(farm.draining ? ["draining", "draining"] : ["up", `up ${duration(farm.uptime)}`]));
  fill(document, {
    "#address": farm.address,
    "#rate": whole(rate),
    "#held": farm.leases,
    "#of": `of ${farm.capacity} workers held`,
    "#waiting": farm.waiting,
    "#envs": brief(farm.workers.reduce((sum, worker) => sum + worker.envs, 0)),
    "#steps": brief(farm.steps),
    "#crashed": brief(farm.deaths + farm.timeouts),
  });
  showChart(farm.history, farm.crashes.map((crash) => now - crash.time));
  showPlots(farm);
  const earlier = new Map(before?.workers.map((worker) => [worker.name, worker]));
  keepInStep($("#workers"), farm.workers, (worker) => worker.name, "#worker", (row, worker) =>
    showWorker(row, worker, earlier.get(worker.name)));
  keepInStep($("#crashes"), [...farm.crashes].reverse(), (crash) => crash.worker, "#crash", (item, crash) =>
    fill(item, {
      ".name": crash.worker,
      ".env": crash.env,
      ".cause": crash.cause,
      ".when": `${duration(now - crash.time)} ago`,
      pre: crash.log || "It printed nothing.",
    }));
}

function showChart(samples, crashAges) {
  const span = Math.max(30, samples[0]?.[0] ?? 0), peak = Math.max(10, ...samples.map(([, rate]) => rate));
  const unit = 10 ** Math.floor(Math.log10(peak));
  const top = unit * [1, 1.5, 2, 3, 4, 5, 6, 8, 10].find((factor) => factor * unit >= peak);
  const x = (age) => 1000 * (1 - (age - (samples.at(-1)?.[0] ?? 0)) / span);
  const line = samples.map(([age, rate]) => `${x(age)} ${100 * (1 - rate / top)}`).join("L");
  $("#line").setAttribute("d", line && `M${line}`);
  $("#area").setAttribute("d", line && `M${x(samples[0][0])} 100L${line}V100Z`);
  const marks = crashAges.filter((age) => age < span).map((age) => `M${Math.min(1000, x(age))} 0V100`);
  $("#marks").setAttribute("d", marks.join(""));
  fill(document, { "#top": brief(top), "#middle": brief(top / 2), "#since": `${duration(span)} ago` });
}

function showPlots(farm) {
  const plots = $("#plots"), count = Math.min(Math.max(farm.capacity, farm.workers.length), 512);
  plots.classList.toggle("many", count > 16);
  while (plots.children.length > count) plots.lastChild.remove();
  while (plots.children.length < count) plots.append(document.createElement("i"));
  [...plots.children].forEach((plot, index) => {
    const worker = farm.workers[index];
    plot.dataset.state = worker?.state ?? "free";
    plot.title = worker ? `${worker.name} ${worker.state} ${worker.env ?? ""}` : "free";
  });
}

function showWorker(row, worker, old) {
  const steps = old ? worker.steps - old.steps : 0;
  const busy = worker.state === "held" && worker.busy > 2;
  $(".state", row).dataset.state = busy ? "busy" : worker.state;
  fill(row, {
    ".name": worker.name,
    ".lease": worker.lease,
    ".env": worker.envs > 1 ? `${worker.env} ×${worker.envs}` : worker.env,
    ".holder": worker.holder,
    ".state": busy ? `busy ${duration(worker.busy)}` : worker.state,
    ".rate": old ? whole(steps / (worker.age - old.age)) : null,
    ".step": stepTime(steps ? (worker.step_seconds - old.step_seconds) / steps : worker.step_seconds / worker.steps),
    ".memory": worker.memory && `${whole(worker.memory / 2 ** 20)} MiB`,
    ".age": duration(worker.age),
    ".restarts": worker.restarts,
  });
  $("button", row).hidden = worker.state !== "held";
  $("button", row).onclick = () => look(worker);
}

// Frames

function look(worker) {
  let figure = [...$("#frames").children].find((one) => one.dataset.key === worker.name);
  if (!figure) {
    figure = $("#frames").appendChild(copyOf("#frame"));
    figure.dataset.key = worker.name;
    $(".follow", figure).onchange = $(".place", figure).onchange = $(".screen", figure).onclick = () => draw(figure);
    $(".close", figure).onclick = () => {
      URL.revokeObjectURL($("img", figure).src);
      figure.remove();
    };
  }
  fill(figure, { ".env": worker.env, ".name": worker.name });
  $(".place", figure).max = worker.envs - 1;
  $(".which", figure).hidden = worker.envs < 2;
  figure.scrollIntoView({ block: "nearest" });
  draw(figure);
}

async function draw(figure) {
  const turn = (figure.turn = Symbol()), image = $("img", figure);
  await figure.request?.catch(() => {}); // a worker draws one frame at a time
  while (figure.turn === turn && figure.isConnected) {
    const start = performance.now();
    try {
      const response = await (figure.request = get(`frames/${figure.dataset.key}/${$(".place", figure).value || 0}`));
      if (!response.ok) throw new Error(await response.text());
      const picture = await response.blob();
      URL.revokeObjectURL(image.src);
      Object.assign(image, { src: URL.createObjectURL(picture), hidden: false });
      fill(figure, { ".why": "" });
    } catch (error) {
      fill(figure, { ".why": error.message });
    }
    // The dearer a frame is, the rarer.
    do await sleep(Math.min(10, Math.max(1, (20 * (performance.now() - start)) / 1000)));
    while (document.hidden);
    if (!$(".follow", figure).checked) return;
  }
}

let shown;

async function refresh() {
  takeTokenFromUrl();
  try {
    const response = await get("status");
    if (response.status === 401) return askForToken();
    const farm = await response.json();
    show(farm, shown);
    shown = farm;
  } catch (error) {
    console.error(error);
    setHealth("down", "no answer, retrying");
  }
}

async function watch() {
  await refresh();
  for (;;) {
    await sleep(1);
    if (!document.hidden) await refresh();
  }
}

watch();
