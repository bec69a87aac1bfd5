// The operating point: how strict the bundle is, with both rates, and the sheet for sign-off.

import { button, counted, make, percent } from "./parts.js";
import { act, app, ask } from "./server.js";

const NO_EXAMPLES = "Not known yet. Answer some groups as unknown and apply them, and it is measured here.";

export async function pointView() {
  const { revision } = app.state;
  const { points, current, caveat } = await ask("points");
  const figures = make("div.figures");
  const actions = make("div.row");
  const label = make("label.setting", { htmlFor: "accept" });
  const oninput = () => {
    const { accept, known, unknown, site } = points[slider.value];
    const isSaved = slider.valueAsNumber === current;
    const goal = percent(accept, 1).replace(".0", "");
    slider.ariaValueText = goal;
    label.replaceChildren("Aim to pass ", make("b", goal), " of known photos", isSaved ? ", as it does now" : "");
    figures.replaceChildren(
      rate("Known photos that pass", known, `From ${counted(known.photos, "known photo")}. ${caveat}`),
      rate(
        "Unknown photos that pass",
        unknown,
        unknown
          ? `From ${counted(unknown.photos, "example")}. Other kinds of unknown may pass more often.`
          : NO_EXAMPLES,
      ),
      make(
        "div.box",
        make("h2", "Site photos that pass"),
        make("b", site[0].toLocaleString("en")),
        make("p.quiet", `of ${site[1].toLocaleString("en")} that it has not learned from`),
      ),
    );
    const save = () =>
      act("accept", { accept }, { doing: "Saving…", done: `It now aims to pass ${goal} of known photos.` });
    const sheet = make("a.main", { href: "sheet", download: `sign-off-${revision}.html` }, "Save the sign-off sheet");
    actions.replaceChildren(isSaved ? sheet : button("Use this setting", save, null, "main"));
  };
  const slider = make("input", { type: "range", id: "accept", max: points.length - 1, oninput, autofocus: true });
  slider.value = current;
  oninput();
  return make(
    "section.point",
    make("h1", "Operating point"),
    make("p.quiet", "A stricter setting lets fewer unknown things pass, and turns more good ones away."),
    label,
    slider,
    make("div.ends.quiet", make("span", "Stricter"), make("span", "More lenient")),
    figures,
    actions,
  );
}

/** The share, and a bar from 0 to 100% with its interval marked. */
function rate(title, measured, note) {
  if (!measured) return make("div.box", make("h2", title), make("b", "?"), make("p.quiet", note));
  const bar = make("div.interval", make("i"), make("u"));
  for (const name of ["low", "share", "high"]) bar.style.setProperty(`--${name}`, percent(measured[name], 1));
  const interval = make("p", `90% interval: ${percent(measured.low, 1)} to ${percent(measured.high, 1)}`);
  return make(
    "div.box",
    make("h2", title),
    make("b", percent(measured.share, 1)),
    bar,
    interval,
    make("p.quiet", note),
  );
}
