// The frame of the page: which view shows, the keyboard, and keeping up with the server.

import { answerView } from "./answer.js";
import { changesView } from "./changes.js";
import { knowledgeView } from "./knowledge.js";
import { button, counted, empty, make, percent, waiting } from "./parts.js";
import { pointView } from "./point.js";
import { act, app, ask, notify } from "./server.js";

const VIEWS = { answer: answerView, changes: changesView, knowledge: knowledgeView, point: pointView };
const SCORING_MS = 250;
const IDLE_MS = 2000;

const main = document.querySelector("main");
let drawings = 0;

function loginView() {
  const input = make("input", { type: "password", ariaLabel: "Token", required: true, autofocus: true });
  const onsubmit = (event) => {
    event.preventDefault();
    act("login", { token: input.value });
  };
  const form = make("form.row", { onsubmit }, input, make("button.main", "Open"));
  return empty("This page needs its token", "Ask whoever started the review for it.", form);
}

function scoringView({ done, total }) {
  const bar = make("progress", { value: done, ariaLabel: "Scoring" });
  return empty(`Looking at ${counted(total, "photo")}`, `${percent(done)} done. The page goes on by itself.`, bar);
}

function errorView(error) {
  if (error.status === 401) return loginView();
  return empty("The review can't go on", error.message, button("Try again", app.redraw, "Enter", "main"));
}

/** A view may take its time, and is dropped if another has been asked for meanwhile. */
app.redraw = async () => {
  const { state } = app;
  const drawing = ++drawings;
  const name = Object.hasOwn(VIEWS, location.hash.slice(1)) ? location.hash.slice(1) : "answer";
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  if (state.name) document.querySelector("#bundle b").textContent = state.name;
  document.querySelector("#bundle span").textContent = state.revision ? `revision ${state.revision}` : "";
  document.querySelector("#pending").textContent = state.answers?.length || "";
  const slow = setTimeout(() => drawing === drawings && main.replaceChildren(waiting("One moment…")), 150);
  let view = waiting("One moment…");
  if (state.error) view = errorView(state.error);
  else if (state.revision) view = await VIEWS[name]().catch(errorView);
  else if (state.total) view = scoringView(state);
  clearTimeout(slow);
  if (drawing !== drawings) return;
  main.replaceChildren(view);
  (main.querySelector("[autofocus]") ?? main).focus({ preventScroll: true });
};

/** Another tab or another program may change things too. */
async function poll() {
  const { actions, isBusy } = app;
  const state = await ask("state").catch((error) => ({ error, message: error.message }));
  if (!isBusy && actions === app.actions && JSON.stringify(state) !== JSON.stringify(app.state)) {
    app.state = state;
    app.redraw();
  }
}

async function keepUp() {
  for (let polled = -Infinity; ; await new Promise((wake) => setTimeout(wake, SCORING_MS))) {
    const isSettled = app.state.revision || app.state.error;
    if (isSettled && performance.now() - polled < IDLE_MS) continue;
    await poll();
    polled = performance.now();
  }
}

addEventListener("hashchange", () => {
  notify();
  app.redraw();
});

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input:not([type=checkbox])")) return;
  if (event.key === "Enter" && event.target.matches("button, a, summary")) return;
  // On some keyboards the row of digits gives other marks unless Shift is held.
  const key = (event.code.match(/^Digit(\d)$/)?.[1] ?? event.key).toUpperCase();
  const marked = (document.querySelector("dialog[open]") ?? main).querySelectorAll("[aria-keyshortcuts]");
  const target = [...marked].find((element) => element.ariaKeyShortcuts.toUpperCase() === key);
  if (!target) return;
  event.preventDefault();
  // A key that is held down must not answer groups that nobody has seen.
  if (!event.repeat) target.click();
});

keepUp();
