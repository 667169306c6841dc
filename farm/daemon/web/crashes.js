// The latest crashes, each with the end of its worker's output.

// Colours and cursor moves; titles and links; any other escape.
const ESCAPES = /\x1b\[[0-?]*[ -\/]*[@-~]|\x1b\][^\x07\x1b\n]*(\x07|\x1b\\)?|\x1b[ -\/]*[0-~]/g;
// How faulthandler begins after a fatal signal, and at a deadline.
const STACK_HEADS = ["Fatal Python error", "Current thread 0x", "Stack (most recent call first)"];
const STACK_LINE = /^  File ".*", line \d+ in /m; // a deep stack's head is not in the output's end

// As a terminal would leave it: a progress bar that redraws its line shows once.
function plainText(log) {
  const lines = log.replace(ESCAPES, "").split("\n");
  const lastDrawn = lines.map((line) => line.split("\r").findLast(Boolean) ?? "");
  return lastDrawn.join("\n").replace(/[\0-\x08\x0b-\x1f\x7f]/g, "");
}

function showCrashes(farm) {
  $("#no-crashes").hidden = farm.crashes.length > 0;
  keepInStep($("#crashes"), [...farm.crashes].reverse(), (crash) => crash.worker, "#crash", (item, crash) => {
    fill(item, {
      ".name": crash.worker,
      ".env": crash.env || null,
      ".cause": crash.cause,
      ".when": `${duration(farmTime(farm) - crash.time)} ago${crash.time < farm.started ? ", before the restart" : ""}`,
      ".more code": `farm logs ${crash.worker}`,
    });
    item.ontoggle = () => item.open && showOutput($("pre", item), crash);
  });
}

// Opens at the stack. Without one it opens at the end, where a traceback has its error.
function showOutput(box, crash) {
  const text = plainText(crash.log) || "It printed nothing.";
  const starts = [...STACK_HEADS.map((head) => text.lastIndexOf(head)), text.search(STACK_LINE)];
  const start = starts.find((at) => at >= 0) ?? text.length;
  fill(box, { ".output": text.slice(0, start), ".stack": text.slice(start) });
  box.setAttribute("aria-label", `Output of ${crash.worker}`);
  const lastWords = 58; // pixels, for the three lines that it printed before
  box.scrollTop = start < text.length ? $(".stack", box).offsetTop - lastWords : box.scrollHeight;
}
