// The cards at the top: throughput, capacity and use by token.

const MOST_PLOTS = 1200; // above that, each stands for several workers

const farmTime = (farm) => farm.started + farm.uptime;
const isShared = (farm) => farm.tokens.some((token) => token.name);
const viewerOf = (farm) => farm.tokens[0].name; // the farm's own token is listed first, and a named one alone
const useOfQuota = (token) => token.workers + token.snapshots;
const isAtQuota = (token) => token.max_workers !== null && useOfQuota(token) >= token.max_workers;

// A named token does not see what others hold, so its own count does not tell whether there is room.
function describeRoom(farm) {
  if (farm.room) return `Room for ${whole(farm.room)} more`;
  if (farm.draining) return "No room: the farm is draining";
  if (isAtQuota(farm.tokens[0])) return "No room: this token is at its quota";
  return farm.leases >= farm.capacity ? "No room: the farm is full" : "No room: others hold or await the rest";
}

function showOverview(farm) {
  const forking = [
    `${whole(farm.snapshots)} of ${counted(farm.max_snapshots, "snapshot")}`,
    farm.replay_snapshots && `${whole(farm.replay_snapshots)} more for replays`,
    `workers start by ${farm.start_method}`,
  ];
  fill(document, {
    "#address": farm.address,
    "#rate": perSecond(farm.steps_per_second),
    "#held": whole(farm.leases),
    "#of": `of ${counted(farm.capacity, "worker")} held${viewerOf(farm) && " by this token"}`,
    "#room": describeRoom(farm),
    "#waiting": whole(farm.waiting),
    "#envs": brief(sum(farm.workers, "envs")),
    "#steps": brief(farm.steps),
    "#crashed": brief(farm.deaths + farm.timeouts),
    "#forking": forking.filter(Boolean).join(" · "),
  });
  $("#room").classList.toggle("none", !farm.room);
  showChart(farm.history, farm.crashes.map((crash) => farmTime(farm) - crash.time));
  showPlots(farm);
  $("#sharing").hidden = !isShared(farm);
  keepInStep($("#tokens"), farm.tokens, (token) => token.name, "#use", (item, token) =>
    showUse(item, token, farm.capacity));
}

function showChart(samples, crashAges) {
  const span = Math.max(30, samples[0]?.[0] ?? 0), peak = Math.max(0, ...samples.map(([, rate]) => rate)) || 10;
  const unit = 10 ** Math.floor(Math.log10(peak));
  const top = unit * ([1, 1.5, 2, 3, 4, 5, 6, 8].find((factor) => factor * unit >= peak) ?? 10);
  const x = (age) => 1000 * (1 - (age - (samples.at(-1)?.[0] ?? 0)) / span);
  const line = samples.map(([age, rate]) => `${x(age)} ${100 * (1 - rate / top)}`).join("L");
  $("#line").setAttribute("d", line && `M${line}`);
  $("#area").setAttribute("d", line && `M${x(samples[0][0])} 100L${line}V100Z`);
  const marks = crashAges.filter((age) => age < span).map((age) => `M${Math.min(1000, x(age))} 0V100`);
  $("#marks").setAttribute("d", marks.join(""));
  fill(document, { "#top": brief(top), "#middle": brief(top / 2), "#since": `${duration(span)} ago` });
}

function showPlots(farm) {
  const plots = $("#plots"), slots = Math.max(farm.capacity, farm.workers.length);
  const count = Math.min(slots, MOST_PLOTS);
  plots.dataset.size = count > 128 ? "tiny" : count > 16 ? "small" : "large";
  while (plots.children.length > count) plots.lastChild.remove();
  while (plots.children.length < count) plots.append(document.createElement("i"));
  [...plots.children].forEach((plot, index) => {
    const place = Math.floor((index * slots) / count), worker = farm.workers[place];
    const state = worker ? stateOf(worker) : place < farm.leases + farm.room ? "free" : "unavailable";
    const title = worker ? `${worker.name} ${state} ${worker.env ?? ""}` : state;
    if (plot.title === title) return;
    plot.title = title;
    plot.dataset.state = state;
  });
}

function showUse(item, token, capacity) {
  const quota = token.max_workers, used = quota === null ? token.workers : useOfQuota(token);
  const workers = counted(token.workers, "worker");
  const parts = [quota !== null && workers, counted(token.snapshots, "snapshot"), `${whole(token.waiting)} waiting`];
  fill(item, {
    ".name": token.name || "The farm's own",
    ".held": quota === null ? workers : `${whole(used)} of ${whole(quota)} used`,
    ".rest": parts.filter(Boolean).join(" · "),
  });
  $(".bar", item).classList.toggle("full", isAtQuota(token));
  $(".bar i", item).style.width = `${(100 * used) / ((quota ?? capacity) || 1)}%`;
}
