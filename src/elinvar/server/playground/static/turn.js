// One question and its answer, with what can be done with them.
import { counted } from "./dom.js";
import { TokenView } from "./tokens.js";

export class Turn {
  steps = [];

  // `fingerprint` is that of the model that was asked.
  constructor({ question, request, fingerprint, sent = performance.now() }) {
    Object.assign(this, { question, request, fingerprint, sent });
    this.article = document.getElementById("turn").content.firstElementChild.cloneNode(true);
    this.#part("question").textContent = question;
    this.tokens = new TokenView(this.#part("answer"));
    this.crowd = this.#part("crowd");
  }

  toJSON() {
    const { question, request, fingerprint, sent, steps } = this;
    return { question, request, fingerprint, sent, steps };
  }

  get answer() {
    return this.steps.map((step) => step.text).join("");
  }

  // The request with the seed that it got. A typed one is more exact than the number that comes back.
  get seededRequest() {
    const { path, body } = this.request;
    return { path, body: { ...body, seed: body.seed ?? this.steps[0].seed } };
  }

  // A chat's answer that ran out of length before its own limit has met the context's.
  get hasFilledContext() {
    const { messages, max_tokens: limit } = this.request.body;
    const isShortOfLimit = !(limit > 0) || this.steps.length < limit;
    return Boolean(messages) && this.steps.at(-1).finishReason === "length" && isShortOfLimit;
  }

  add(step) {
    this.steps.push(step);
    this.tokens.add(step);
  }

  finish(api, replay) {
    const [first, last] = [this.steps[0], this.steps.at(-1)];
    const seconds = (last.time - first.time) / 1000;
    const { model } = this.request.body;
    this.#part("facts").textContent = [
      ...(model ? [model] : []),
      `seed ${this.seededRequest.body.seed}`,
      last.finishReason ? `finish: ${last.finishReason}` : "interrupted",
      counted(this.steps.length, "token"),
      ...(seconds > 0 ? [`${Math.round((this.steps.length - 1) / seconds)} tokens/s`] : []),
      `first in ${((first.time - this.sent) / 1000).toFixed(2)} s`,
    ].join(" · ");

    this.#offer("copy", () => this.#copy(api.asCurl(this.seededRequest)));
    if (last.finishReason) this.#offer("replay", replay);
  }

  async #copy(command) {
    const [button, shown] = [this.#part("copy"), this.#part("command")];
    const label = "Copy as curl";
    try {
      await navigator.clipboard.writeText(command);
      button.textContent = "Copied";
      setTimeout(() => (button.textContent = label), 1500);
    } catch {
      // A page served over plain HTTP from another machine has no clipboard.
      shown.textContent = command;
      shown.hidden = false;
      getSelection().selectAllChildren(shown);
    }
  }

  #offer(name, action) {
    this.#part(name).hidden = false;
    this.#part(name).addEventListener("click", action);
  }

  #part(name) {
    return this.article.querySelector(`.${name}`);
  }
}
