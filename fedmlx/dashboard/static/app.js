// Asks the server what is new every second, and has each part of the page show it.

import { showCharts } from "./charts.js";
import { byId, show } from "./dom.js";
import { showFleet } from "./fleet.js";
import { showOverview } from "./overview.js";
import { showRecords } from "./records.js";
import { showTimeline } from "./timeline.js";

const rounds = []; // each at the index of its number
let run = null;
let chosen = null; // the round in the timeline, or null to follow the latest
let wake = () => {};

function choose(round) {
  chosen = round;
  wake();
}

function notice(level, text) {
  Object.assign(byId("notice"), { className: level, hidden: !text });
  show(byId("notice"), text);
}

async function ask() {
  const query = new URLSearchParams({ seen: run?.cursor ?? "", ...(chosen == null ? {} : { round: chosen }) });
  const url = new URL(`page.json?${query}`, location.origin + location.pathname); // fetch refuses a URL with a login
  try {
    const response = await fetch(url, { signal: AbortSignal.timeout(60_000) });
    if (response.ok) return await response.json();
    notice("warn", await response.text());
  } catch {
    const since = run ? ` This is how things stood at ${new Date(run.clock * 1000).toLocaleString()}.` : "";
    notice("warn", `The server does not answer. If the coordinator has exited, run “fedmlx dashboard DIR”.${since}`);
  }
  return null;
}

function render(answer) {
  const moved = answer.cursor !== run?.cursor;
  run = answer;
  rounds.length = run.length;
  for (const row of run.rounds) rounds[row.round] = row;
  notice("plain", null);
  document.querySelector("main").hidden = false;
  showOverview(run, rounds);
  if (moved) showCharts(run, rounds, choose);
  showTimeline(run, chosen, choose);
  showFleet(run);
  showRecords(run, rounds);
}

document.addEventListener("visibilitychange", () => wake());

for (;;) {
  const asked = chosen;
  const answer = document.hidden && run ? null : await ask();
  if (answer) render(answer);
  document.body.classList.toggle("stale", !answer && !document.hidden);
  if (asked === chosen) await new Promise((resolve) => setTimeout((wake = resolve), 1000));
}
