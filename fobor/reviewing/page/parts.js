// What the views are built from. Text only ever becomes text nodes, so no name can be taken for markup.

import { app } from "./server.js";

/** `what` is a tag with any classes, such as "p.quiet". Children that are false, null or undefined are left out. */
export function make(what, ...children) {
  const [tag, ...classes] = what.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  element.append(...children.flat().filter((child) => child !== false && child != null));
  return element;
}

const KEY_NAMES = { ArrowLeft: "←", ArrowRight: "→", Escape: "Esc" };

/** With a `key`, pressing that clicks it. */
export function button(text, onclick, key, kind = "plain") {
  const element = make(`button.${kind}`, { type: "button", onclick }, make("span", text));
  if (key) element.append(make("kbd", { ariaHidden: true }, KEY_NAMES[key] ?? key));
  return Object.assign(element, key && { ariaKeyShortcuts: key });
}

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export const percent = (share, digits = 0) => `${(100 * share).toFixed(digits)}%`;

export const goTo = (view) => () => location.assign(`#${view}`);

export function empty(title, text, ...actions) {
  return make("section.empty", make("h1", title), make("p", text), make("div.row", actions));
}

export function waiting(text) {
  return make("section.empty", make("progress", { ariaLabel: text }), make("p", text));
}

/** A photo that the server does not have is shown by its name. */
export function picture(photo, view = "small") {
  const image = make("img", { loading: "lazy", alt: photo.name, title: photo.name, draggable: false });
  image.onerror = () => image.replaceWith(make("span.missing", make("span", photo.name)));
  return Object.assign(image, { src: `photos/${view}/${photo.key}` });
}

export const MISSING_HINT = "To see photos in place of these names, start the review with --training and their folder.";

/** Photos that open large. `extra` gives what goes under one. */
export function gallery(photos, extra) {
  const figure = (photo, at) =>
    make(
      "figure",
      make("button.bare", { type: "button", onclick: () => enlarge(photos, at) }, picture(photo)),
      make("figcaption", photo.note, extra?.(photo)),
    );
  return make("div.gallery", photos.map(figure));
}

export function openDialog(kind, label, ...children) {
  const dialog = make(
    `dialog.${kind}`,
    { ariaLabel: label, closedBy: "any", onclose: () => dialog.remove() },
    children,
  );
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

const HEAT = { unfamiliar: "Bright places are unfamiliar", class: "Bright places look like its closest class" };

/** One of `photos`, with its heat map if there is one. `boxes` are the photos' checkboxes, if they have any. */
export function enlarge(photos, first, boxes) {
  const dialog = openDialog("large", "Enlarged photo");
  const show = (at) => {
    const photo = photos.at(at % photos.length);
    const box = boxes?.at(at % photos.length);
    const heat = photo.onSite && HEAT[app.state.heat];
    const toggle = () => {
      box.click();
      show(at);
    };
    dialog.replaceChildren(
      make(
        "div.pair",
        make(
          box?.checked === false ? "figure.unticked" : "figure",
          picture(photo, "large"),
          make("figcaption", photo.name),
        ),
        heat ? make("figure", picture(photo, "heat"), make("figcaption", heat)) : null,
      ),
      make(
        "div.row",
        button("Previous", () => show(at - 1), "ArrowLeft"),
        button("Next", () => show(at + 1), "ArrowRight"),
        box && button(box.checked ? "Untick" : "Tick", toggle, "X"),
        button("Close", () => dialog.close(), "Escape", "main"),
      ),
    );
    dialog.querySelector(".main").focus();
  };
  show(first);
}
