// The one way to the server, and the state that it last gave.

export const UNKNOWN = "unknown";

export const app = { state: {}, isBusy: false, actions: 0, redraw: () => {} };

const UNREACHABLE = "The server does not answer. Your answers so far are kept. Start the review again to go on.";

/** GET, or with a body POST. An error has the response's `status`, which is 0 if there was none. */
export async function ask(name, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(`api/${name}`, body && post).catch(() => null);
  const reply = await response?.json().catch(() => null);
  if (response?.ok && reply) return reply;
  const message = reply?.error ?? (response ? "Something went wrong. The terminal of fobor says what." : UNREACHABLE);
  throw Object.assign(new Error(message[0].toUpperCase() + message.slice(1)), { status: response?.status ?? 0 });
}

export function notify(message = "", isError = false) {
  Object.assign(document.querySelector("#notice"), { textContent: message, className: isError ? "bad" : "good" });
}

/** Have the server do something, and show what comes of it. `onDone` runs first if it went well. */
export async function act(name, body, { doing, done, onDone } = {}) {
  if (app.isBusy) return;
  app.isBusy = true;
  app.actions += 1;
  document.body.ariaBusy = Boolean(doing);
  notify(doing);
  try {
    app.state = await ask(name, { revision: app.state.revision, ...body });
    onDone?.();
    notify(done);
    app.redraw();
  } catch (error) {
    notify(error.message, true);
  } finally {
    app.isBusy = document.body.ariaBusy = false;
  }
}

export function takeBack(answer, onDone) {
  return act("take-back", { answers: [answer.id] }, { onDone });
}
