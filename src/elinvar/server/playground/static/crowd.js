// Sends a request again among 15 others, draws all 16 streams, and compares the answer.
import { element } from "./dom.js";

// A browser opens six connections to a host, so the 15 travel as three requests of five prompts.
const NEIGHBOURS = [
  ["The harbour", "A recipe for bread:", "In 1903,", "Dear Sir,", "The best way to learn"],
  ["def main():", "Why is the sky", "Chapter One", "The rules of chess", "Ten facts about owls:"],
  ["My first job", "The moon is", "To build a boat,", "Breaking news:", "A short poem:"],
];
const ARRIVAL_GAP_MS = 120;
const SVG = "http://www.w3.org/2000/svg";

export async function replayInCrowd(api, request, original, section, signal) {
  const timeline = new Timeline();
  const verdict = element("p", "verdict", "Sending it among 15 others…");
  section.replaceChildren(verdict, timeline.figure);
  section.hidden = false;
  section.scrollIntoView({ block: "nearest" });

  const replayed = [];
  const follow = async (sent, firstRow, delay) => {
    await new Promise((resolve) => setTimeout(resolve, delay));
    for await (const step of api.stream(sent, signal)) {
      timeline.mark(firstRow + step.index, step.time);
      if (firstRow === 0) replayed.push(step);
    }
  };
  const length = Math.min(Math.max(original.length, 24), 256);
  const crowd = NEIGHBOURS.map((prompt, turn) => {
    const body = { prompt, max_tokens: Math.round(length * (1.2 - 0.3 * turn)), temperature: 1, ignore_eos: true };
    return follow({ path: "v1/completions", body }, 1 + turn * prompt.length, turn * ARRIVAL_GAP_MS);
  });
  const outcomes = await Promise.allSettled([follow(request, 0, ARRIVAL_GAP_MS / 2), ...crowd]);
  const failure = outcomes.find((outcome) => outcome.status === "rejected");
  if (failure) {
    section.hidden = true;
    throw failure.reason;
  }

  const at = firstDifference(original, replayed);
  verdict.classList.add(at < 0 ? "same" : "different");
  verdict.textContent =
    at < 0
      ? `Identical: the same ${original.length} tokens and log-probabilities, bit for bit, among 15 others.`
      : `Different, from token ${at}. Has the server's model or version changed since the first answer?`;
  return verdict.textContent;
}

function firstDifference(expected, found) {
  const essence = (step) => step && JSON.stringify([step.text, step.reasoning, step.score, step.finishReason]);
  return (expected.length > found.length ? expected : found).findIndex(
    (_, at) => essence(expected[at]) !== essence(found[at]),
  );
}

// A row for each stream, and a tick for each token.
class Timeline {
  #start = performance.now();
  #svg = document.createElementNS(SVG, "svg");
  #caption = element("figcaption");
  #rows = Array.from({ length: 16 }, () => document.createElementNS(SVG, "path"));

  constructor() {
    this.#svg.setAttribute("preserveAspectRatio", "none");
    this.#svg.setAttribute("role", "img");
    this.#svg.setAttribute("aria-label", "When the tokens of 16 streams arrived");
    this.#svg.append(...this.#rows);
    this.figure = element("figure", "", this.#svg, this.#caption);
  }

  mark(row, time) {
    const elapsed = Math.round(time - this.#start);
    const path = this.#rows[row];
    path.setAttribute("d", `${path.getAttribute("d") ?? ""}M${elapsed} ${row + 0.15}v0.7`);
    this.#svg.setAttribute("viewBox", `0 0 ${elapsed * 1.01} 16`);
    this.#caption.textContent = `A row is a stream, yours first, and a tick is a token: ${(elapsed / 1000).toFixed(1)} s in all.`;
  }
}
