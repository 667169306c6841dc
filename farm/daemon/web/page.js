// Asks for the status once a second, and says so when what the page shows is out of date.

const PATIENCE_SECONDS = 2; // for one answer

let latest; // status
let answeredAt; // when the latest came
let refreshSoon = () => {};

function setHealth(state, text, headline) {
  const stale = state === "down" && !$("main").hidden;
  $("#health").dataset.state = state;
  fill(document, { "#health": text });
  if (stale) {
    const time = answeredAt.toLocaleString([], { weekday: "short", hour: "numeric", minute: "2-digit", second: "2-digit" });
    fill(document, { "#stale": `These numbers are from ${time}. Still trying to reach the farm.` });
  }
  $("#stale").hidden = !stale;
  $("main").classList.toggle("stale", stale);
  setTitle(headline);
}

// A hidden tab asks for nothing, so it claims nothing.
function setTitle(headline) {
  document.title = [!document.hidden && headline, latest?.address ?? "envfarm"].filter(Boolean).join(" · ");
}

function show(farm) {
  if (latest && viewerOf(latest) !== viewerOf(farm)) return startAnew();
  [latest, answeredAt] = [farm, new Date()];
  leaveLogin(viewerOf(farm));
  const rate = farm.steps_per_second, headline = `${rate < 1000 ? perSecond(rate) : brief(rate)} steps/s`;
  if (farm.draining) setHealth("draining", "draining", headline);
  else setHealth("up", `up ${duration(farm.uptime)}`, headline);
  showOverview(farm);
  showWorkers(farm);
  showCrashes(farm);
  cards.forEach((card) => card.update());
}

async function refresh() {
  takeTokenFromUrl();
  const noAnswer = () => setHealth("down", "no answer", "No answer");
  // A daemon that is frozen or cut off refuses nothing, so the request would only fail much later.
  const overdue = setTimeout(noAnswer, PATIENCE_SECONDS * 1000), token = sessionStorage.token;
  try {
    const response = await get("status");
    if (response.status === 401) {
      askForToken(token);
      setHealth("locked", "locked", "Locked");
    } else {
      const farm = await response.json();
      if (token !== sessionStorage.token) return; // another has been given meanwhile
      if (token) sessionStorage.accepted = token;
      show(farm);
    }
  } catch (error) {
    console.error(error);
    noAnswer();
  } finally {
    clearTimeout(overdue);
  }
}

async function watch() {
  await refresh();
  while (!document.body.hidden) {
    await Promise.race([sleep(1), new Promise((wake) => (refreshSoon = wake))]);
    if (!document.hidden && !document.body.hidden) await refresh();
  }
}

document.onvisibilitychange = () => (document.hidden ? setTitle() : refreshSoon());
watch();
