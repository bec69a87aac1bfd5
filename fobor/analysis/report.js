// Names come from users, so they only ever enter the page as text nodes and attribute values.
const COLOURS = ["#2f7ed8", "#e4572e", "#8f5bd1", "#d99a00", "#1a9e77", "#c2478f"];
const SVG_TAGS = new Set(["svg", "rect", "line", "polyline", "circle", "text"]);
const updates = []; // each redraws its part for a stop of the slider

function make(tag, attributes, ...children) {
  const element = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  set(element, attributes).append(...children.flat().filter((child) => child != null));
  return element;
}

function set(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

function live(element, redraw) {
  updates.push((stop) => redraw(element, stop));
  return element;
}

const liveText = (tag, text) => live(make(tag, {}), (element, stop) => (element.textContent = text(stop)));
const colour = (index) => COLOURS[index % COLOURS.length];
const percent = (part, whole) => (whole ? `${((100 * part) / whole).toFixed(1)}%` : "none");
const passing = (tally, stop) => percent(tally.passing[stop], tally.photos);
const number = (value) => Number(value.toPrecision(6)).toString();
const section = (title, ...parts) => make("section", {}, make("h2", {}, title), ...parts);
const label = (x, y, text, anchor = "middle") => make("text", { x, y, "text-anchor": anchor }, text);
const picture = (jpeg, alt) => make("img", { src: `data:image/jpeg;base64,${jpeg}`, alt });
const cells = (tag, values) => make("tr", {}, values.map((value) => (value instanceof Node ? value : make(tag, {}, value))));
const table = (id, head, rows) => make("div", { class: "scroll" }, make("table", { id }, cells("th", head), rows.map((row) => cells("td", row))));

function control() {
  const slider = make("input", { type: "range", id: "accept", min: 0, max: data.accepts.length - 1, value: data.own });
  slider.addEventListener("input", () => updates.forEach((update) => update(Number(slider.value))));
  const asked = (stop) => `--accept ${data.accepts[stop]}${stop === data.own ? ` (${data.ownName})` : ""}`;
  return make("div", { id: "control" },
    make("label", { for: "accept" }, liveText("b", asked), liveText("span", (stop) => `: threshold ${number(data.thresholds[stop])}`)),
    slider,
    make("div", { class: "row" }, data.groups.map((group, index) =>
      make("div", { class: "figure" }, set(liveText("b", (stop) => passing(group, stop)), { style: `color:${colour(index)}` }),
        `accepted, of ${group.photos.toLocaleString()} (${group.name})`))));
}

function histogram() {
  const [width, height, low, high] = [620, 280, data.edges[0], data.edges.at(-1)];
  const x = (score) => 10 + ((width - 20) * (Math.min(high, Math.max(low, score)) - low)) / (high - low);
  const tallest = Math.max(...[...data.groups, data.calibration].flatMap((group) => group.bins.map((count) => count / (group.photos || 1)))) || 1;
  const bars = data.groups.flatMap((group, index) => group.bins.map((count, bin) => {
    const size = ((height - 20) * count) / (group.photos || 1) / tallest;
    const left = x(data.edges[bin]);
    return make("rect", { x: left, y: height - size, width: x(data.edges[bin + 1]) - left - 1, height: size, fill: colour(index), opacity: 0.6 });
  }));
  const { bins, photos } = data.calibration;
  const steps = bins.flatMap((count, bin) => [bin, bin + 1].map((edge) => [x(data.edges[edge]), height - ((height - 20) * count) / photos / tallest]));
  const behind = make("polyline", { id: "calibration", points: [[10, height], ...steps, [width - 10, height]].join(" "), fill: "#8883", stroke: "#888" });
  const at = (stop) => x(data.thresholds[stop]);
  return section("Scores", make("svg", { id: "histogram", width, viewBox: `0 0 ${width} ${height + 24}` }, behind, bars,
    live(make("line", { y1: 16, y2: height, stroke: "CanvasText", "stroke-width": 2 }), (line, stop) => set(line, { x1: at(stop), x2: at(stop) })),
    live(label(0, 11, "threshold"), (text, stop) => set(text, { x: Math.min(width - 30, Math.max(30, at(stop))) })),
    label(10, height + 18, `${number(low)} (unknown)`, "start"), label(width - 10, height + 18, `${number(high)} (known)`, "end")),
    make("p", { class: "quiet" }, `In grey, behind: the ${photos.toLocaleString()} known photos that set the threshold.`));
}

function roc() {
  const side = 270;
  const place = (falseShare, trueShare) => [40 + side * falseShare, 10 + side * (1 - trueShare)];
  const [known, ...others] = data.groups;
  const lines = others.flatMap((group, index) => [
    make("polyline", { points: data.curves[group.name].map((point) => place(...point)).join(" "), fill: "none", stroke: colour(index + 1), "stroke-width": 2 }),
    live(make("circle", { r: 5, fill: colour(index + 1) }), (dot, stop) => {
      const [cx, cy] = place(group.passing[stop] / group.photos, known.passing[stop] / known.photos);
      set(dot, { cx, cy });
    }),
  ]);
  return section("Accepted at each threshold", make("svg", { id: "roc", width: side + 60, viewBox: `0 0 ${side + 60} ${side + 34}` },
    make("rect", { x: 40, y: 10, width: side, height: side, fill: "none", stroke: "#8888" }), lines,
    label(36, 20, "100%", "end"), label(36, side + 24, "0", "end"), label(40 + side, side + 28, "100%"), label(40 + side / 2, side + 28, "unknown accepted"),
    set(label(-side / 2 - 10, 30, "known accepted"), { transform: "rotate(-90)" })));
}

function classes() {
  const judged = data.classes.some((row) => row.right != null);
  const own = data.classes.some((row) => row.threshold != null);
  const head = [judged ? "class" : "best class", "photos", "accepted", judged ? "named right" : null, own ? "own threshold" : null];
  const rows = data.classes.map((row) => [
    row.name, row.photos.toLocaleString(), liveText("td", (stop) => passing(row, stop)),
    row.right == null ? "" : percent(row.right, row.photos), row.threshold == null ? "" : number(row.threshold),
  ].filter((_, column) => head[column]));
  return section("Classes", table("classes", head.filter(Boolean), rows),
    own ? make("p", { class: "quiet" }, "The slider's other stops use one threshold for all classes.") : null);
}

function confusion({ names, rows, of }) {
  const body = rows.map((row, truth) => [`${truth + 1} ${names[truth]}`, ...row.map((count, named) => {
    const strength = count ? 20 + (60 * count) / Math.max(...row) : 0;
    const style = `background: color-mix(in srgb, ${colour(truth === named ? 0 : 1)} ${strength}%, transparent)`;
    return make("td", { style, title: `${names[truth]}, named ${names[named]}` }, count ? `${count}` : "");
  })]);
  return section(of > names.length ? `Confusion: the ${names.length} most confused of ${of} classes` : "Confusion",
    table("confusion", ["true class, and what it was named", ...names.map((_, index) => `${index + 1}`)], body));
}

function gallery({ title, total, photos }) {
  return section(total > photos.length ? `${title} (${photos.length} of ${total.toLocaleString()})` : `${title} (${total})`,
    make("div", { class: "gallery" }, photos.map((photo) => make("figure", { title: photo.path },
      photo.jpegs.length ? photo.jpegs.map((jpeg) => picture(jpeg, photo.path)) : make("img", { alt: "no longer there" }),
      make("figcaption", {}, make("b", {}, photo.verdict),
        photo.truth && make("span", {}, `is really ${photo.truth}`),
        make("span", {}, `score ${number(photo.score)}`),
        liveText("span", (stop) => (stop === data.own ? "" : `would ${photo.score >= data.thresholds[stop] ? "pass" : "be turned away"}`)),
        photo.peak && make("span", {}, photo.peak),
        make("span", {}, photo.name))))));
}

document.title = data.title;
document.body.append(make("main", {},
  make("h1", {}, data.title), make("p", { class: "quiet", id: "about" }, `${data.date}. ${data.about}`),
  make("div", { id: "headlines" }, data.headlines.map((line) => make("p", {}, line))),
  make("div", { class: "row", id: "figures" }, Object.entries(data.figures).map(([name, value]) => make("div", { class: "figure" }, make("b", {}, value), name))),
  make("p", { class: "quiet" }, data.note),
  control(),
  make("div", { class: "row" }, histogram(), data.curves && roc()),
  data.severalClasses ? make("div", { class: "row" }, classes(), data.confusion && confusion(data.confusion)) : null,
  data.inspects ? make("p", { class: "quiet" }, "Under each photo is a map of what is unfamiliar in it. Blue is usual, and yellow marks the peak of a photo that is unusual. Compare photos by the value of their peaks. A box marks the worst region of a photo that scores below the threshold.") : null,
  data.galleries.map(gallery),
  data.errors?.length ? section("Photos that could not be scored", table("errors", ["path", "cause"], data.errors)) : null));
updates.forEach((update) => update(data.own));
