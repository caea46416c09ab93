// The conversation: sends one thing at a time, and says what went wrong.
import { Api } from "./api.js";
import { replayInCrowd } from "./crowd.js";
import { chosenModel, hasShownModels, noGenerator, onModelChosen, showModels } from "./models.js";
import { clearMarks, markInvalid, readSettings, restoreSettings, typedSettings } from "./settings.js";
import { load, save } from "./storage.js";
import { hideAlternatives } from "./tokens.js";
import { Turn } from "./turn.js";

const ALTERNATIVES = 5;
const CONTEXT_IS_FULL = "The conversation has filled the model's context. Press New chat to go on.";
const byId = (id) => document.getElementById(id);
const [message, key, status] = ["message", "key", "status"].map(byId);

const api = new Api();
let turns = [];
// The controllers of the job that is running, and of the latest check of the server.
let running = null;
let checking = null;

async function connect(signal) {
  const wanted = chosenModel();
  const served = await api.served(signal, wanted);
  // The user may have chosen again meanwhile.
  if (wanted === chosenModel()) showModels(served);
  if (!served.naming) throw noGenerator(served.models);
  return served;
}

// Connects without a question. Whatever the user does next makes its outcome stale.
async function checkServer() {
  if (running) return;
  checking?.abort();
  const { signal } = (checking = new AbortController());
  try {
    await connect(signal);
    if (!signal.aborted) report("");
  } catch (error) {
    if (!signal.aborted) complain(error);
  }
}

function requestFor(question, { system, sampling }, { canChat, naming }) {
  if (!canChat) {
    return { path: "v1/completions", body: { ...naming, prompt: question, ...sampling, logprobs: ALTERNATIVES } };
  }
  const messages = [
    ...(system ? [{ role: "system", content: system }] : []),
    ...turns.flatMap((turn) => [
      { role: "user", content: turn.question },
      { role: "assistant", content: turn.answer },
    ]),
    { role: "user", content: question },
  ];
  const body = { ...naming, messages, ...sampling, logprobs: true, top_logprobs: ALTERNATIVES };
  return { path: "v1/chat/completions", body };
}

async function ask(signal) {
  const settings = readSettings();
  const question = message.value;
  message.value = "";
  let turn;
  try {
    const served = await connect(signal);
    turn = addTurn({ question, request: requestFor(question, settings, served), fingerprint: served.fingerprint });
    turn.article.scrollIntoView({ block: "nearest" });
    for await (const step of api.stream(turn.request, signal)) keepingTheEndInView(() => turn.add(step));
  } finally {
    if (turn?.steps.length) {
      keepingTheEndInView(() => finish(turn));
    } else {
      // Nothing came of it, so the question goes back to where it can be sent again.
      if (turn) turns.pop().article.remove();
      message.value = beforeDraft(question);
    }
  }
  if (!saveAll()) warn("The browser has no room to keep this answer through a reload.");
  else if (turn.hasFilledContext) warn(CONTEXT_IS_FULL);
  else report(turn.answer);
}

function beforeDraft(question) {
  return message.value ? `${question}\n${message.value}` : question;
}

function addTurn(facts) {
  const turn = new Turn(facts);
  turns.push(turn);
  byId("turns").append(turn.article);
  return turn;
}

function finish(turn) {
  const replay = async (signal) => {
    const { model } = turn.request.body;
    const { fingerprint } = await (model ? api.served(signal, model) : connect(signal));
    report(await replayInCrowd(api, turn, fingerprint, signal));
  };
  turn.finish(api, () => perform(replay));
}

// Measuring lays the page out. Doing so for each token of a fast stream would freeze it, so it is once a frame.
let isFrameAwaited = false;
function keepingTheEndInView(change) {
  if (!isFrameAwaited) {
    isFrameAwaited = true;
    const page = document.documentElement;
    const top = page.scrollTop;
    const wasAtEnd = page.scrollHeight - top - page.clientHeight < 60;
    requestAnimationFrame(() => {
      isFrameAwaited = false;
      const hasScrolledUp = page.scrollTop < top;
      if (wasAtEnd && !hasScrolledUp) page.scrollTop = page.scrollHeight;
    });
  }
  change();
}

async function perform(job) {
  if (running) return;
  checking?.abort();
  running = new AbortController();
  showRunning();
  report("");
  try {
    await job(running.signal);
  } catch (error) {
    if (!running.signal.aborted) complain(error);
  } finally {
    running = null;
    showRunning();
  }
}

// Send and Stop are two buttons, so that a second or a late click cannot do the opposite of what was meant.
function showRunning() {
  byId("send").disabled = Boolean(running);
  byId("clear").disabled = Boolean(running);
  byId("picker").disabled = Boolean(running);
  byId("stop").disabled = !running;
  document.body.classList.toggle("running", Boolean(running));
}

// Said to screen readers only.
function report(text) {
  status.textContent = text;
  status.className = "unseen";
  clearMarks();
}

function warn(text) {
  keepingTheEndInView(() => {
    status.textContent = text;
    status.className = "error";
  });
}

function complain(error) {
  if (error.status === 401) {
    warn(api.key ? "The server does not accept this API key." : "This server needs an API key.");
    markInvalid(key.id);
  } else if (error.isAdvice) {
    warn(error.message);
  } else if (error.code === "context_length_exceeded") {
    const cure = turns.length ? "Press New chat, or shorten the message." : "Shorten it, or the system prompt.";
    warn(`The ${turns.length ? "conversation" : "message"} is too long for the model's context. ${cure}`);
  } else {
    warn(`Error: ${error.message}`);
    markInvalid(error.param);
  }
}

// False if the turns could not be kept.
function saveAll() {
  const unanswered = turns.find((turn) => !turn.steps.length);
  save("form", { settings: typedSettings(), draft: unanswered ? beforeDraft(unanswered.question) : message.value });
  return save("turns", turns.filter((turn) => turn.steps.length));
}

function restoreAll() {
  const form = load("form");
  if (form) {
    restoreSettings(form.settings);
    message.value = form.draft;
  }
  for (const { steps, ...facts } of load("turns") ?? []) {
    const turn = addTurn(facts);
    for (const step of steps) turn.add(step);
    finish(turn);
  }
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  message.focus();
  if (message.value.trim()) perform(ask);
});
// The second click of a double one falls through its disabled button, and would take the focus away.
byId("composer").addEventListener("mousedown", (event) => event.target === event.currentTarget && event.preventDefault());
byId("stop").addEventListener("click", () => {
  running?.abort();
  message.focus();
});
byId("clear").addEventListener("click", () => {
  turns = [];
  byId("turns").replaceChildren();
  hideAlternatives();
  report("");
  saveAll();
  message.focus();
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
});
onModelChosen(checkServer);
key.addEventListener("input", () => (api.key = key.value.trim()));
key.addEventListener("change", checkServer);
key.addEventListener("keydown", (event) => event.key === "Enter" && message.focus());
addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing) return;
  hideAlternatives();
  running?.abort();
});
// The server may have been restarted from another window. If it is not there, the next question says so.
addEventListener("focus", () => hasShownModels() && connect().catch(() => {}));
addEventListener("pagehide", saveAll);
// A browser may discard a hidden tab without another event.
document.addEventListener("visibilitychange", saveAll);

byId("panel").open = matchMedia("(min-width: 50rem)").matches;
restoreAll();
const restoredDraft = message.value;
await checkServer();
// Only here does the focus move by itself, and only if nothing has been typed.
const isUntouched = !running && message.value === restoredDraft && document.activeElement.matches("body, #message");
if (key.hasAttribute("aria-invalid") && !api.key && isUntouched) key.focus();
