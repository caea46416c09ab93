// The header: says which model answers, and offers a choice if there are several.
import { element } from "./dom.js";
import { load, save } from "./storage.js";

const picker = document.getElementById("picker");
const caption = document.getElementById("model");
const USES = { embed: "makes vectors, at /v1/embeddings", rerank: "ranks documents, at /v1/rerank" };

let chosen = load("model");

export function chosenModel() {
  return chosen;
}

export function onModelChosen(listener) {
  picker.addEventListener("change", () => {
    chosen = picker.value;
    save("model", chosen);
    listener();
  });
}

export function hasShownModels() {
  return Boolean(caption.textContent) || !picker.hidden;
}

export function showModels({ generators, name, canChat }) {
  const names = generators.map(({ id }) => id);
  picker.hidden = names.length < 2;
  // Replacing the options would close a list that is open.
  if (JSON.stringify(names) !== JSON.stringify([...picker.options].map(({ value }) => value))) {
    picker.replaceChildren(...names.map((id) => Object.assign(element("option", "", id), { value: id })));
  }
  picker.value = name;
  if (!name) caption.textContent = "No model here generates text";
  else if (!canChat) caption.textContent = `${name} has no chat template, so it continues your text`;
  else caption.textContent = picker.hidden ? name : "";
}

export function noGenerator(models) {
  const uses = models.map(({ id, task }) => `${id} ${USES[task]}`).join("; ");
  return Object.assign(new Error(`${uses}. To chat, add a chat model to elinvar serve.`), { isAdvice: true });
}
