// Sends a request again with 15 others, draws all 16 streams, and compares the answer.
import { counted, element } from "./dom.js";

// A browser opens six connections to a host, so the 15 travel as three requests of five prompts.
const NEIGHBOURS = [
  ["The harbour", "A recipe for bread:", "In 1903,", "Dear Sir,", "The best way to learn"],
  ["def main():", "Why is the sky", "Chapter One", "The rules of chess", "Ten facts about owls:"],
  ["My first job", "The moon is", "To build a boat,", "Breaking news:", "A short poem:"],
];
const OTHERS = NEIGHBOURS.flat().length;
const SVG = "http://www.w3.org/2000/svg";

// `fingerprint` is that of the model that is served now. Returns the verdict.
export async function replayInCrowd(api, turn, fingerprint, signal) {
  const { steps: original, crowd: section } = turn;
  const timeline = new Timeline();
  const verdict = element("p", "verdict", `Sending it with ${OTHERS} others…`);
  section.replaceChildren(verdict, timeline.figure);
  section.hidden = false;
  section.scrollIntoView({ block: "nearest" });

  const replayed = [];
  // For each other stream, how many of the replay's tokens had come when each of its own did.
  const progress = Array.from({ length: OTHERS }, () => new Set());
  const follow = async (request, firstRow) => {
    for await (const step of api.stream(request, signal)) {
      const row = firstRow + step.index;
      timeline.mark(row, step.time);
      if (row === 0) replayed.push(step);
      else progress[row - 1].add(replayed.length);
    }
  };
  const length = Math.min(Math.max(original.length, 24), 256);
  const { model } = turn.request.body;
  const crowd = NEIGHBOURS.map((prompt, group) => {
    const body = { model, prompt, max_tokens: Math.round(length * (1.2 - 0.3 * group)), temperature: 1, ignore_eos: true };
    return follow({ path: "v1/completions", body }, 1 + group * prompt.length);
  });
  const outcomes = await Promise.allSettled([follow(turn.seededRequest, 0), ...crowd]);
  const failure = outcomes.find((outcome) => outcome.status === "rejected");
  if (failure) {
    section.hidden = true;
    throw failure.reason;
  }

  const at = firstDifference(original, replayed);
  verdict.classList.add(at < 0 ? "same" : "different");
  if (at < 0) {
    const same = `the same ${counted(original.length, "token")} and log-probabilities, bit for bit`;
    verdict.textContent = `Identical: ${same}, ${company(progress, replayed.length)}.`;
  } else {
    const model = fingerprint === turn.fingerprint ? "is the same" : "has changed since the first answer";
    verdict.textContent = `Different, from token ${at}. The server's fingerprint ${model}.`;
  }
  return verdict.textContent;
}

// A stream ran beside the replay if their tokens came by turns. One turn may be only the network's doing.
function company(progress, length) {
  const turnsOf = (counts) => [...counts].filter((count) => count > 0 && count < length).length;
  const beside = progress.filter((counts) => turnsOf(counts) > 1).length;
  if (beside === OTHERS) return `among ${OTHERS} others`;
  if (beside) return `among ${beside} of the ${OTHERS} others; the rest ran before or after it`;
  return "but no other stream was seen to run beside it. The answer may be too short, or --max-num-seqs too low";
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
