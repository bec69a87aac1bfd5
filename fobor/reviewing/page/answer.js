// The first view: one group at a time, to be named.

import { button, counted, empty, enlarge, gallery, goTo, MISSING_HINT, make, openDialog, picture } from "./parts.js";
import { act, app, ask, takeBack, UNKNOWN } from "./server.js";

const CLASS_KEYS = "ASDFGHJ";
const MOST_LISTED = 40;

let round = {};
// The place of the group that shows. One past the last is the end of the round.
let at = 0;

const holds = (group, answer) => group.photos.some(({ key }) => answer.keys.includes(key));
const answerTo = (group) => app.state.answers.findLast((answer) => holds(group, answer));

function moveToOpen(from) {
  at = round.groups.findIndex((group, place) => place >= from && !answerTo(group));
  if (at < 0) at = round.groups.length;
}

const moveTo = (place) => () => {
  at = Math.max(0, place);
  app.redraw();
};

export async function answerView() {
  const { revision } = app.state;
  if (round.revision !== revision) {
    round = { ...(await ask("groups")), revision, from: round.from };
    moveToOpen(round.from ?? 0);
    round.from = 0;
  }
  if (!round.groups.length) {
    return empty("There is nothing to ask", "It has learned from all of these photos. Start a review of newer ones.");
  }
  const next = round.groups[at + 1];
  for (const { key } of next ? [...next.photos, ...next.nearest] : []) new Image().src = `photos/small/${key}`;
  return make("div.answer", steps(), at < round.groups.length ? groupView(round.groups[at]) : endView());
}

function steps() {
  const step = (group, place) =>
    make(answerTo(group) ? "button.done" : "button", {
      type: "button",
      tabIndex: -1,
      textContent: place + 1,
      ariaLabel: `Group ${place + 1}${answerTo(group) ? ", answered" : ""}`,
      ariaCurrent: place === at ? "step" : null,
      onclick: moveTo(place),
    });
  return make("div.steps", round.groups.map(step));
}

/** It takes back the answer to the group that shows, or else the latest. */
function takeBackButton(group) {
  const answer =
    (group && answerTo(group)) ?? app.state.answers.findLast((each) => round.groups.some((g) => holds(g, each)));
  const showGroup = () => {
    at = round.groups.findIndex((each) => holds(each, answer));
  };
  return Object.assign(
    button("Take back", () => takeBack(answer, showGroup), "Z"),
    { disabled: !answer },
  );
}

function endView() {
  const count = round.groups.filter(answerTo).length;
  const askAgain = () => {
    round = { ...round, revision: null, from: round.groups.length };
  };
  return empty(
    `You have answered ${count} of ${counted(round.groups.length, "group")}`,
    "Nothing changes until you apply the answers. Next you can see what they would do.",
    count > 0 && button("Check and apply", goTo("changes"), "Enter", "main"),
    round.left > 0 &&
      button("More groups", () => act("more", {}, { doing: "Choosing groups…", onDone: askAgain }), "M"),
    button("Back", moveTo(at - 1), "ArrowLeft"),
    takeBackButton(),
  );
}

function groupView(group) {
  const { photos, guess } = group;
  const given = answerTo(group);
  const isTicked = ({ key }) => (given ? given.keys.includes(key) : !group.unticked?.has(key));
  const boxes = photos.map((photo, place) =>
    make("input", {
      type: "checkbox",
      checked: isTicked(photo),
      disabled: Boolean(given),
      ariaKeyShortcuts: place + 1,
    }),
  );
  const keys = (ticked) => photos.filter((_, place) => boxes[place].checked === ticked).map(({ key }) => key);
  const onchange = () => {
    group.unticked = new Set(keys(false));
  };
  const say = (label) => act("answer", { keys: keys(true), label }, { onDone: () => moveToOpen(at + 1) });
  const large = (place) => () => enlarge(photos, place, given ? undefined : boxes);
  const tile = (photo, place) =>
    make(
      "div.tile",
      make("label", picture(photo), boxes[place], make("kbd", { ariaHidden: true }, place + 1)),
      make("button.zoom", { type: "button", ariaLabel: `Enlarge ${photo.name}`, onclick: large(place) }),
    );
  const these = photos.length > 1 ? "Are these" : "Is this";
  const question =
    guess === UNKNOWN
      ? [`${these} `, make("em", UNKNOWN), ", in none of the classes?"]
      : [`${these} `, make("em", guess), "?"];
  return make(
    "div.group",
    make(
      "section",
      make("h1", given ? ["You answered ", make("em", given.label)] : question),
      make(
        "p.quiet",
        given ? "Take it back to answer again." : "Untick any photo that is not like the rest, then answer below.",
      ),
      make("div.tiles", { onchange }, photos.map(tile)),
    ),
    make("aside", make("h2", "Nearest training photos"), gallery(group.nearest), make("p.hint", MISSING_HINT)),
    make(
      "footer",
      !given && make("div.row", choices(group, say)),
      make(
        given ? "div.row" : "div.row.minor",
        button("Enlarge", large(0), "E"),
        takeBackButton(group),
        button("Back", moveTo(at - 1), "ArrowLeft"),
        button(given ? "Next" : "Skip", moveTo(at + 1), "ArrowRight"),
      ),
    ),
  );
}

/** With few classes each keeps its key from group to group. With many, the newest and the likeliest get the keys. */
function choices({ guess, likeliest }, say) {
  const { classes, answers } = app.state;
  const latest = answers.findLast(({ label }) => classes.includes(label))?.label;
  const keyed =
    classes.length <= CLASS_KEYS.length
      ? classes
      : [...new Set([...likeliest.slice(0, -1), latest ?? likeliest.at(-1)])];
  return [
    button(`Yes, ${guess}`, () => say(guess), "Enter", "main"),
    ...[UNKNOWN, ...keyed].map((name, place) =>
      Object.assign(
        button(name === UNKNOWN ? "Unknown" : name, () => say(name), `U${CLASS_KEYS}`[place]),
        { hidden: name === guess },
      ),
    ),
    button(keyed.length < classes.length ? "Other or new class" : "New class", () => chooseClass(say), "N"),
  ];
}

function chooseClass(say) {
  const list = make("div.options");
  const option = (text, name) =>
    button(text, () => {
      dialog.close();
      say(name);
    });
  const oninput = () => {
    const typed = input.value.trim();
    const isTyped = (name) => name.toLowerCase() === typed.toLowerCase();
    const found = app.state.classes.filter((name) => name.toLowerCase().includes(typed.toLowerCase()));
    const listed = found.toSorted((a, b) => isTyped(b) - isTyped(a)).slice(0, MOST_LISTED);
    list.replaceChildren(...listed.map((name) => option(name, name)));
    if (typed && !found.some(isTyped)) list.append(option(`Start the new class “${typed}”`, typed));
    if (typed) list.firstChild.className = "main";
  };
  const onsubmit = (event) => {
    event.preventDefault();
    list.querySelector(".main")?.click();
  };
  const input = make("input", { maxLength: 100, oninput, autofocus: true, autocapitalize: "off" });
  const form = make("form", { onsubmit }, make("label", "Type the name of the class", input));
  const cancel = button("Cancel", () => dialog.close(), "Escape");
  const dialog = openDialog("choose", "Choose a class", form, list, cancel);
  oninput();
}
