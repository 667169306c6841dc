// The token: from the address bar or the form, into each request.

// As farm_client reads a URL: a % that starts no escape stands for itself.
function unquote(text) {
  const bytes = (escapes) => Uint8Array.from(escapes.slice(1).split("%"), (hex) => parseInt(hex, 16));
  return text.replace(/(%[0-9a-f]{2})+/gi, (escapes) => new TextDecoder().decode(bytes(escapes)));
}

// `text` is a token, or has one of the two links that `farm serve` prints, perhaps with the rest of its line.
function takeToken(text) {
  const link = text.match(/(?:^|https?:\/\/\S*)#token=(\S*)/i) ?? text.match(/farms?:\/\/(\S+)@/i);
  const token = link ? unquote(link[1]) : text.trim();
  let hint = "";
  if (!token || (!link && /(farms?|https?):\/\//i.test(text))) {
    hint = "That holds no token. Look in FARM_TOKEN, or in the file that farm serve named when it started.";
  } else if (/[\0\r\n]/.test(token)) {
    hint = "That token has a character that cannot be sent. Copy it again.";
  } else {
    sessionStorage.token = token;
  }
  fill(document, { "#hint": hint });
}

// A URL's fragment is never sent, and we take it out of the address bar at once.
function takeTokenFromUrl() {
  if (!location.hash.startsWith("#token=")) return;
  takeToken(location.hash);
  history.replaceState(null, "", location.pathname);
}

function get(path) {
  const bytes = String.fromCharCode(...new TextEncoder().encode(sessionStorage.token ?? ""));
  return fetch(path, { headers: { Authorization: `Bearer ${bytes}` }, signal: AbortSignal.timeout(20000) });
}

function askForToken(refused) {
  if (refused && refused === sessionStorage.token) {
    const wasValid = refused === sessionStorage.accepted;
    sessionStorage.clear();
    sessionStorage.hint = wasValid
      ? "The token that you signed in with has been removed or replaced. Ask the farm's operator for a new one."
      : "The farm refused that token. Try another.";
  }
  if (latest) return startAnew();
  if (sessionStorage.hint) fill(document, { "#hint": sessionStorage.hint });
  sessionStorage.removeItem("hint");
  if ($("#login").hidden) {
    $("#login").hidden = false;
    $("#token").focus();
  }
}

// Nothing that one token has seen stays for the next: no frame, no output and no search.
function startAnew() {
  document.body.hidden = true;
  location.reload();
}

function leaveLogin(name) {
  fill(document, { "#viewer": name });
  $("#sign-out").hidden = !sessionStorage.token;
  const asked = !$("#login").hidden;
  $("#login").hidden = true;
  $("main").hidden = false;
  if (asked) $("main").focus({ preventScroll: true });
}

$("#sign-out").onclick = () => {
  sessionStorage.clear();
  startAnew();
};

$("#login").onsubmit = (event) => {
  event.preventDefault();
  takeToken($("#token").value);
  $("#token").value = "";
  refreshSoon();
};
