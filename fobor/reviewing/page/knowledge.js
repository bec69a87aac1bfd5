// What the bundle knows: its photos by class, the classes that it mixes up, and its lessons.

import { undoButton } from "./changes.js";
import { button, counted, gallery, MISSING_HINT, make } from "./parts.js";
import { act, app, ask, takeBack, UNKNOWN } from "./server.js";

const COMMANDS = { export: "Trained", teach: "Taught", calibrate: "Operating point set" };
const MOST_NAMED = 6;

let known = {};
// The class that is open, and the photo whose button was pressed last. Both outlast a redrawing.
let open;
let pressed;

export async function knowledgeView() {
  const { revision, canUndo } = app.state;
  if (known.revision !== revision) known = { ...(await ask("knowledge")), revision };
  open ??= known.classes[0].name;
  const mixUp = ({ name, other, count, of }) =>
    make("li", make("b", name), " is taken for ", make("b", other), ` in ${count} of its ${of} photos.`);
  return make(
    "div.columns",
    make(
      "section",
      make("h1", "What it knows"),
      make("p.quiet", "The most doubtful photos of each class come first. Remove any that is in the wrong class."),
      make("p.hint", MISSING_HINT),
      known.classes.map(classView),
    ),
    make(
      "aside",
      make("h2", "Classes that get mixed up"),
      known.mixed.length ? make("ul", known.mixed.map(mixUp)) : make("p.quiet", "None of them does."),
      make("h2", "Lessons so far"),
      make("ol", known.lessons.map(lessonView)),
      canUndo && undoButton(),
    ),
  );
}

function classView({ name, photos }) {
  const title = make(
    "summary",
    make("b", name === UNKNOWN ? "Examples of unknowns" : name),
    make("span.quiet", counted(photos.length, "photo")),
  );
  const details = make("details", { name: "class", open: name === open }, title);
  const fill = () => {
    if (!details.open) return;
    open = name;
    if (!details.querySelector(".gallery")) details.append(gallery(photos, removeButton));
  };
  fill();
  return Object.assign(details, { ontoggle: fill });
}

function removeButton({ key }) {
  const removal = app.state.answers.find(({ keys, label }) => !label && keys.includes(key));
  const onclick = () => {
    pressed = key;
    if (removal) takeBack(removal);
    else act("answer", { keys: [key], label: null }, { done: "It will be removed once you check and apply." });
  };
  return Object.assign(button(removal ? "Keep it" : "Remove", onclick, null, removal ? "removed" : "plain"), {
    autofocus: key === pressed,
  });
}

function lessonView({ command, photos }) {
  const named = photos.slice(0, MOST_NAMED).map(([name, count]) => `${name} (${count})`);
  const more = photos.length > MOST_NAMED ? ` and ${photos.length - MOST_NAMED} more` : "";
  return make("li", make("b", COMMANDS[command] ?? command), named.length > 0 && `: ${named.join(", ")}${more}`);
}
