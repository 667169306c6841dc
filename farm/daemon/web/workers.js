// The table of workers. A large farm gets a summary and a search, and lists its rows a few at a time.

const BUSY_SECONDS = 2; // a call that has run this long is worth pointing out
const MANY = 32, PAGE = 20, GROUPS = 5;

const chosen = new Map(); // by field, the group that the table is narrowed to
let rowLimit = PAGE;

const longCall = (worker) => (worker.busy > BUSY_SECONDS ? worker.busy : 0);
const stateOf = (worker) => (worker.stuck ? "stuck" : worker.state === "held" && longCall(worker) ? "busy" : worker.state);
const stuckFirst = (a, b) => b.stuck - a.stuck;
const envOf = ({ env, runtime }) => (runtime && !env.endsWith(`@${runtime}`) ? `${env}@${runtime}` : env);
const groupOf = (worker, field) => (field === "state" ? stateOf(worker) : worker[field] ?? "–");

// Stuck workers and long calls first, and then old leases, which somebody may have forgotten.
function byInterest(a, b) {
  return stuckFirst(a, b) || longCall(b) - longCall(a) || Boolean(b.lease) - Boolean(a.lease) || b.age - a.age;
}

function findWorkers(workers) {
  const words = $("#find").value.toLowerCase().split(/\s+/), order = $("#order").value;
  const matches = (worker) => {
    const text = [worker.name, worker.lease, worker.env, worker.holder, worker.token, stateOf(worker)];
    if (longCall(worker)) text.push("busy");
    return words.every((word) => text.join(" ").toLowerCase().includes(word))
      && [...chosen].every(([field, name]) => groupOf(worker, field) === name);
  };
  return workers.filter(matches).sort(order === "interest" ? byInterest : (a, b) => b[order] - a[order]);
}

function showWorkers(farm) {
  // A search stays in sight when the farm shrinks.
  const many = farm.workers.length > MANY || chosen.size > 0 || $("#find").value !== "";
  const found = many ? findWorkers(farm.workers) : [...farm.workers].sort(stuckFirst);
  const listed = many ? found.slice(0, rowLimit) : found;
  $("#finder").hidden = $("#listed").hidden = !many;
  $("#no-workers").hidden = many || found.length > 0;
  $("#more").hidden = listed.length === found.length;
  $("#pool table").classList.toggle("shared", isShared(farm));
  const share = `Showing ${whole(listed.length)} of ${counted(found.length, "worker")}`;
  const narrowed = found.length < farm.workers.length ? `, out of ${whole(farm.workers.length)} in all` : "";
  if (many) {
    fill(document, { "#listed span": found.length ? `${share}${narrowed}.` : "No worker matches." });
    document.querySelectorAll("[data-field]").forEach((list) => showGroups(list, farm.workers));
  }

  keepInStep($("#workers"), listed, (worker) => worker.name, "#worker", showWorker);
}

function showGroups(list, workers) {
  const field = list.dataset.field, byName = new Map(chosen.has(field) ? [[chosen.get(field), []]] : []);
  for (const worker of workers) {
    const name = groupOf(worker, field);
    if (!byName.has(name)) byName.set(name, []);
    byName.get(name).push(worker);
  }
  const all = [...byName].map(([name, members]) => ({ name, members }));
  all.sort((a, b) => b.members.length - a.members.length || a.name.localeCompare(b.name));
  const isListed = (group, rank) => rank < GROUPS || all.length === GROUPS + 1 || group.name === chosen.get(field);
  const groups = all.filter(isListed), rest = all.filter((group, rank) => !isListed(group, rank));
  if (rest.length) groups.push({ name: null, members: rest.flatMap((group) => group.members) });

  keepInStep(list, groups, (group) => JSON.stringify(group.name), "#group", (button, { name, members }) => {
    fill(button, {
      ".label": name ?? counted(rest.length, "other"),
      ".count": whole(members.length),
      ".speed": perSecond(sum(members, "steps_per_second")),
    });
    button.title = name ?? "";
    button.disabled = name === null;
    button.setAttribute("aria-pressed", name === chosen.get(field));
    button.style.setProperty("--share", `${(100 * members.length) / (workers.length || 1)}%`);
    button.onclick = () => {
      if (name === chosen.get(field)) chosen.delete(field);
      else chosen.set(field, name);
      listAnew(PAGE);
    };
  });
}

function showWorker(row, worker) {
  const state = stateOf(worker), button = $("button", row);
  const doing = worker.stuck && worker.state !== "held" && worker.state;
  $(".state", row).dataset.state = state;
  fill(row, {
    ".name": worker.name,
    ".lease": worker.lease,
    ".env": worker.envs > 1 ? `${envOf(worker)} ×${worker.envs}` : envOf(worker),
    ".holder": worker.holder,
    ".token": worker.token || null,
    ".state": [state, doing, longCall(worker) && duration(worker.busy)].filter(Boolean).join(" "),
    ".rate": perSecond(worker.steps_per_second),
    ".step": stepTime(worker.step_time),
    ".memory": worker.total_memory && `${whole(worker.total_memory / 2 ** 20)} MiB`,
    ".age": duration(worker.age),
    ".restarts": worker.restarts,
  });
  row.dataset.lease = worker.lease ?? "";
  button.hidden = worker.state !== "held";
  button.setAttribute("aria-label", `Look at ${worker.env} on ${worker.name}`);
  button.onclick = () => look(worker);
}

function listAnew(limit) {
  rowLimit = limit;
  showWorkers(latest);
}

$("#find").oninput = $("#order").onchange = () => listAnew(PAGE);

$("#more").onclick = () => {
  const firstNew = rowLimit;
  listAnew(rowLimit + 2 * PAGE);
  const buttons = [...$("#workers").children].slice(firstNew).map((row) => $("button", row));
  (buttons.find((button) => !button.hidden) ?? $("#pool")).focus({ preventScroll: true });
};
