// One question and its answer, with what can be done with them.
import { replayInCrowd } from "./crowd.js";
import { TokenView } from "./tokens.js";

export class Turn {
  steps = [];
  #sent = performance.now();

  constructor(question, request) {
    this.question = question;
    this.request = request;
    this.article = document.getElementById("turn").content.firstElementChild.cloneNode(true);
    this.#part("question").textContent = question;
    this.tokens = new TokenView(this.#part("answer"));
  }

  get answer() {
    return this.steps.map((step) => step.text).join("");
  }

  add(step) {
    this.steps.push(step);
    this.tokens.add(step);
  }

  // `perform` runs one job at a time, and reports its outcome.
  finish(api, perform) {
    const [first, last] = [this.steps[0], this.steps.at(-1)];
    const seconds = (last.time - first.time) / 1000;
    this.#part("facts").textContent = [
      `seed ${first.seed}`,
      last.finishReason ? `finish: ${last.finishReason}` : "interrupted",
      `${this.steps.length} tokens`,
      ...(seconds > 0 ? [`${Math.round((this.steps.length - 1) / seconds)} tokens/s`] : []),
      `first in ${((first.time - this.#sent) / 1000).toFixed(2)} s`,
    ].join(" · ");

    const again = { ...this.request, body: { ...this.request.body, seed: first.seed } };
    this.#offer("copy", () => this.#copy(api.asCurl(again)));
    if (last.finishReason) {
      this.#offer("replay", () => perform((signal) => replayInCrowd(api, again, this.steps, this.#part("crowd"), signal)));
    }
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
