// The answers so far, what they would change, and applying them.

import { button, counted, empty, gallery, goTo, make, waiting } from "./parts.js";
import { act, app, ask, takeBack } from "./server.js";

const FLIPS = {
  rejected: "Would now be turned away",
  accepted: "Would now pass",
  renamed: "Would get another class",
};

export async function changesView() {
  const { answers, elsewhere, canUndo } = app.state;
  const others = elsewhere > 0 && `Kept for a review of other photos: ${counted(elsewhere, "answer")}.`;
  if (!answers.length) {
    const answer = button("Answer some groups", goTo("answer"), "Enter", "main");
    return empty(
      "No answers are waiting",
      others || "What you answer is listed here, with what it would change.",
      answer,
      canUndo && undoButton(),
    );
  }
  const preview = make("div", waiting("Working out what these answers would change…"));
  ask("changes")
    .then((changes) => previewView(changes, answers))
    .catch((error) => make("div.box.bad", make("h2", "These answers can't be applied"), make("p", error.message)))
    .then((view) => preview.replaceChildren(view));
  return make("div", preview, make("h2", "Your answers"), others && make("p.quiet", others), answers.map(answerRow));
}

export function undoButton() {
  const done = "The bundle is as it was before. Undoing again brings the change back.";
  return button("Undo the last change", () => act("undo", {}, { doing: "Undoing…", done }));
}

function answerRow(answer) {
  const { keys, label } = answer;
  const photos = keys.map((key) => ({ key, name: label ?? "to be removed", onSite: Boolean(label) }));
  const back = button("Take back", () => takeBack(answer));
  return make("div.given", make("b", label ?? "Remove"), gallery(photos), back);
}

function figure(title, [before, after, total], note) {
  const counts = make("b", `${before.toLocaleString("en")} → ${after.toLocaleString("en")}`);
  return (
    total > 0 && make("div.box", make("h2", title), counts, make("p.quiet", `of ${total.toLocaleString("en")} ${note}`))
  );
}

function previewView({ learned, harms, doubtful, others, known, examples, flips }, answers) {
  const force = harms.length > 0;
  const done = "The bundle has learned the answers. A running server takes that up by itself.";
  const apply = () => act("apply", { answers: answers.map(({ id }) => id), force }, { doing: "Applying…", done });
  const flipped = Object.entries(flips).filter(([, { count }]) => count);
  const flipView = ([kind, { count, photos }]) => [
    make("h2", `${FLIPS[kind]}: ${count.toLocaleString("en")}`),
    count > photos.length && make("p.quiet", `These are the first ${photos.length}.`),
    gallery(photos),
  ];
  return make(
    "section",
    make(
      "div.heading",
      make("h1", "What would change"),
      !force && button(`Apply ${counted(answers.length, "answer")}`, apply, "A", "main"),
    ),
    make("p.quiet", learned.join(" ")),
    force &&
      make(
        "div.box.bad",
        make("h2", "Some answers may be wrong"),
        make("p", `With them, ${harms.join(" and ")}. Look for wrong ones below, and take them back.`),
        make("p.quiet", "These photos disagree most with their answers."),
        gallery(doubtful),
        button("They are right: apply anyway", apply),
      ),
    make(
      "div.figures",
      figure("Other site photos that pass", others, "that it has not learned from"),
      figure("Known photos that pass", known, "from before, each scored as if new"),
      figure("Unknown photos that pass", examples, "from before, each scored as if new"),
    ),
    flipped.length ? flipped.flatMap(flipView) : make("p", "No other photo of the site would get another verdict."),
  );
}
