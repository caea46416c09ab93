// The form of settings, read as people type them. The server judges their ranges.

const form = document.getElementById("settings");
const DECIMAL = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,2})?$/i;
const WHOLE = /^[+-]?\d+$/;
const NO_SEED = -1n;

// The system prompt, and the fields of a request.
export function readSettings() {
  const sampling = {};
  for (const input of form.querySelectorAll("[data-kind]")) {
    const text = input.value.normalize("NFKC").trim().replace("−", "-");
    if (text) sampling[input.name] = READERS[input.dataset.kind](text, input);
  }
  return { system: form.elements.system.value, sampling };
}

const READERS = {
  decimal: (text, input) => Number(checked(text.replace(",", "."), DECIMAL, input, "a number, such as 0.9")),
  whole: (text, input) => Number(checked(text, WHOLE, input, "a whole number, in digits only")),
  seed(text, input) {
    const seed = BigInt(checked(text, WHOLE, input, "a whole number, or empty for a new one each time"));
    return seed === NO_SEED ? undefined : String(seed);
  },
};

function checked(text, pattern, input, expected) {
  if (pattern.test(text)) return text;
  const label = input.labels[0].textContent.trim();
  throw Object.assign(new Error(`${label} must be ${expected}.`), { param: input.name });
}

// Shows the field that an error is about, if the form has it. Focus stays, since the user may be typing.
export function markInvalid(name) {
  const input = name && form.elements[name];
  if (!input) return;
  input.setAttribute("aria-invalid", "true");
  document.getElementById("panel").open = true;
  input.scrollIntoView({ block: "nearest" });
}

export function clearMarks() {
  for (const input of form.elements) input.removeAttribute("aria-invalid");
}

// The API key has no name, so it is not among these.
export function typedSettings() {
  return Object.fromEntries(new FormData(form));
}

export function restoreSettings(typed) {
  for (const input of form.querySelectorAll("[name]")) {
    if (input.type === "checkbox") input.checked = input.name in typed;
    else input.value = typed[input.name] ?? input.value;
  }
}
