// An answer's tokens, shaded by probability, with the alternatives to each.
import { element } from "./dom.js";

const tooltip = document.getElementById("alternatives");
const MARGIN = 8;

export class TokenView {
  #scores = new Map();

  constructor(container) {
    this.container = container;
    for (const kind of ["pointerover", "focusin"]) container.addEventListener(kind, ({ target }) => this.#show(target));
    for (const kind of ["pointerleave", "focusout"]) container.addEventListener(kind, () => (tooltip.hidden = true));
    container.addEventListener("keydown", (event) => this.#move(event));
  }

  add({ text, reasoning, score, finishReason }) {
    const token = element("span", "token", ...(reasoning ? [element("i", "", reasoning)] : []), text);
    this.container.append(token);
    // A token that is part of a character has no text until the next one.
    if (!score || !(token.textContent || finishReason)) return;
    token.classList.toggle("end", !token.textContent);
    token.style.setProperty("--surprise", 1 - Math.exp(score.logprob));
    token.setAttribute("aria-describedby", tooltip.id);
    // One stop for Tab in each answer; the arrow keys do the rest.
    token.tabIndex = this.#scores.size ? -1 : 0;
    this.#scores.set(token, score);
  }

  #move(event) {
    if (event.key === "Escape") tooltip.hidden = true;
    const tokens = [...this.#scores.keys()];
    const at = tokens.indexOf(event.target);
    const next = tokens[{ ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: tokens.length - 1 }[event.key]];
    if (!next) return;
    event.preventDefault();
    for (const token of tokens) token.tabIndex = token === next ? 0 : -1;
    next.focus();
  }

  #show(target) {
    const token = target.closest(".token");
    const score = this.#scores.get(token);
    tooltip.hidden = !score;
    if (!score) return;
    const others = score.top_logprobs.filter((other) => other.token !== score.token);
    const rows = [score, ...others].sort((a, b) => b.logprob - a.logprob);
    tooltip.replaceChildren(...rows.map((row) => alternative(row, row === score)));

    const [box] = token.getClientRects();
    const { offsetWidth: width, offsetHeight: height } = tooltip;
    const fitsBelow = box.bottom + height + MARGIN < innerHeight;
    tooltip.style.left = `${Math.max(MARGIN, Math.min(box.left, innerWidth - width - 2 * MARGIN))}px`;
    tooltip.style.top = `${fitsBelow ? box.bottom + MARGIN : box.top - height - MARGIN}px`;
  }
}

function alternative({ token, logprob }, chosen) {
  const probability = Math.exp(logprob);
  const percent = probability < 0.001 ? "<0.1%" : `${(100 * probability).toFixed(1)}%`;
  const row = element("p", chosen ? "chosen" : "", element("code", "", JSON.stringify(token)), element("span", "", percent));
  row.style.setProperty("--probability", probability);
  return row;
}
