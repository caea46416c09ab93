// An answer's tokens, shaded by probability, with the alternatives to each.
import { element } from "./dom.js";

const tooltip = document.getElementById("alternatives");
const MARGIN = 8;
// How the API spells a token that is not whole characters.
const SPELLED_BYTES = /^bytes:((?:\\x[0-9a-f]{2})+)$/;
const FIRST_LEAD_BYTE = 0xc0;
let described = null;

export function hideAlternatives() {
  tooltip.hidden = true;
  described = null;
}

// The box follows a token that has the focus. A pointer has been left behind by its token.
for (const kind of ["scroll", "resize"]) {
  addEventListener(kind, () => (described?.matches(":focus, :hover") ? place() : hideAlternatives()));
}

export class TokenView {
  #scores = new Map();
  // The bytes of a character that the tokens so far have only begun.
  #begun = [];

  constructor(container) {
    this.container = container;
    for (const kind of ["pointerover", "focusin"]) container.addEventListener(kind, ({ target }) => this.#show(target));
    for (const kind of ["pointerleave", "focusout"]) container.addEventListener(kind, hideAlternatives);
    container.addEventListener("keydown", (event) => this.#move(event));
  }

  add({ text, reasoning, score, finishReason }) {
    const token = element("span", "token", ...(reasoning ? [element("i", "", reasoning)] : []), text);
    this.container.append(token);
    const begun = this.#begun;
    const bytes = score && bytesOf(score.token);
    this.#begun = bytes ? unfinished([...begun, ...bytes]) : [];
    // A token that is part of a character has no text until the next one.
    if (!score || !(token.textContent || finishReason)) return;
    token.classList.toggle("end", !token.textContent);
    token.style.setProperty("--surprise", 1 - Math.exp(score.logprob));
    token.setAttribute("aria-describedby", tooltip.id);
    // One stop for Tab in each answer; the arrow keys do the rest.
    token.tabIndex = this.#scores.size ? -1 : 0;
    this.#scores.set(token, { ...score, begun });
  }

  #move(event) {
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
    if (!score) return hideAlternatives();
    const chosen = [score.token, score.logprob];
    const others = score.top.filter(([other]) => other !== score.token);
    const rows = [chosen, ...others].sort((a, b) => b[1] - a[1]);
    tooltip.replaceChildren(...rows.map((row) => alternative(row, row === chosen, score.begun)));
    described = token;
    place();
  }
}

// Puts the box beside its token, while that is between the header and the composer.
function place() {
  const [box] = described.getClientRects();
  const top = document.querySelector("header").getBoundingClientRect().bottom;
  const bottom = document.getElementById("composer").getBoundingClientRect().top;
  tooltip.hidden = !box || box.bottom < top || box.top > bottom;
  if (tooltip.hidden) return;
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const fitsBelow = box.bottom + height + MARGIN < innerHeight;
  tooltip.style.left = `${Math.max(MARGIN, Math.min(box.left, innerWidth - width - 2 * MARGIN))}px`;
  tooltip.style.top = `${fitsBelow ? box.bottom + MARGIN : Math.max(0, box.top - height - MARGIN)}px`;
}

function alternative([token, logprob], chosen, begun) {
  const probability = Math.exp(logprob);
  const percent = probability < 0.001 ? "<0.1%" : `${(100 * probability).toFixed(1)}%`;
  const row = element("p", chosen ? "chosen" : "", shown(token, begun), element("span", "", percent));
  row.style.setProperty("--probability", probability);
  return row;
}

// Part of a character is shown as the character that it completes, if it does.
function shown(token, begun) {
  const bytes = bytesOf(token);
  if (!bytes) return element("code", "", JSON.stringify(token));
  const text = decoded([...begun, ...bytes]).replace(/\ufffd+/g, "…");
  const hex = bytes.map((byte) => byte.toString(16).padStart(2, "0").toUpperCase());
  return element("code", "", JSON.stringify(text), element("small", "", `part of a character: ${hex.join(" ")}`));
}

// Nothing for a token of whole characters.
function bytesOf(token) {
  const digits = token.match(SPELLED_BYTES)?.[1].split("\\x").slice(1);
  return digits?.map((byte) => parseInt(byte, 16));
}

function unfinished(bytes) {
  const start = bytes.findLastIndex((byte) => byte >= FIRST_LEAD_BYTE);
  return start >= 0 && decoded(bytes.slice(start)) === "\ufffd" ? bytes.slice(start) : [];
}

function decoded(bytes) {
  return new TextDecoder().decode(Uint8Array.from(bytes));
}
