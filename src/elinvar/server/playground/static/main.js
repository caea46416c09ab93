// The conversation: reads the forms, and sends one thing at a time.
import { Api } from "./api.js";
import { Turn } from "./turn.js";

const ALTERNATIVES = 5;
const byId = (id) => document.getElementById(id);
const [message, settings, status] = ["message", "settings", "status"].map(byId);

const api = new Api();
let turns = [];
let canChat;
let running = null;

async function connect() {
  const model = await api.model();
  canChat = await api.canChat();
  byId("model").textContent = canChat ? model : `${model} has no chat template, so it continues your text`;
}

function requestFor(question) {
  const { system, ...numbers } = Object.fromEntries(new FormData(settings));
  const given = Object.entries(numbers).filter(([, value]) => value !== "");
  const sampling = Object.fromEntries(given.map(([name, value]) => [name, Number(value)]));
  if (!Number.isSafeInteger(sampling.seed ?? 0)) throw new Error("a browser cannot send a seed of 2^53 or more");
  if (!canChat) return { path: "v1/completions", body: { prompt: question, ...sampling, logprobs: ALTERNATIVES } };
  const messages = [
    ...(system ? [{ role: "system", content: system }] : []),
    ...turns.flatMap((turn) => [
      { role: "user", content: turn.question },
      { role: "assistant", content: turn.answer },
    ]),
    { role: "user", content: question },
  ];
  return { path: "v1/chat/completions", body: { messages, ...sampling, logprobs: true, top_logprobs: ALTERNATIVES } };
}

async function ask(signal) {
  const question = message.value;
  if (canChat === undefined) await connect();
  const turn = new Turn(question, requestFor(question));
  byId("turns").append(turn.article);
  message.value = "";
  try {
    turn.article.scrollIntoView({ block: "nearest" });
    for await (const step of api.stream(turn.request, signal)) keepingTheEndInView(() => turn.add(step));
  } finally {
    if (turn.steps.length) {
      turns.push(turn);
      keepingTheEndInView(() => turn.finish(api, perform));
    } else {
      // Nothing came of it, so the question goes back to where it can be sent again.
      turn.article.remove();
      message.value ||= question;
    }
  }
  return turn.answer;
}

function keepingTheEndInView(change) {
  const page = document.documentElement;
  const atEnd = page.scrollHeight - page.scrollTop - page.clientHeight < 60;
  change();
  if (atEnd) page.scrollTop = page.scrollHeight;
}

// What `job` returns is said to screen readers; an error is shown to all.
async function perform(job) {
  if (running) return;
  running = new AbortController();
  showRunning();
  report("");
  try {
    report(await job(running.signal));
  } catch (error) {
    if (error.name !== "AbortError") complain(error);
  } finally {
    running = null;
    showRunning();
  }
}

function showRunning() {
  byId("send").textContent = running ? "Stop" : "Send";
  byId("clear").disabled = Boolean(running);
  document.body.classList.toggle("running", Boolean(running));
}

function report(text, isError = false) {
  status.textContent = text;
  status.className = isError ? "error" : "unseen";
}

function complain(error) {
  if (error.status !== 401) return report(`Error: ${error.message}`, true);
  report(api.key ? "The server does not accept this API key." : "This server needs an API key.", true);
  byId("panel").open = true;
  byId("key").focus();
}

function send() {
  if (!message.value.trim()) return;
  if (settings.checkValidity()) return perform(ask);
  byId("panel").open = true;
  settings.reportValidity();
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) running.abort();
  else send();
});
message.addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
byId("key").addEventListener("input", ({ target }) => (api.key = target.value.trim()));
byId("key").addEventListener("change", () => connect().then(() => running || report(""), complain));
byId("clear").addEventListener("click", () => {
  turns = [];
  byId("turns").replaceChildren();
  message.focus();
});

byId("panel").open = matchMedia("(min-width: 50rem)").matches;
connect().catch(complain);
