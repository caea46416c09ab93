// Calls the server that sent this page, under whatever prefix a proxy has added.

const BASE = location.origin + new URL(import.meta.url).pathname.replace(/ui\/+api\.js$/, "");
const UNREACHABLE = "the server cannot be reached. Is it still running?";
const CUT_OFF = "the connection to the server was lost before the answer ended";
const GATEWAY_STATUSES = [502, 503, 504];

class ApiError extends Error {
  constructor({ message, code, param }, status) {
    super(message);
    Object.assign(this, { code, param, status });
  }
}

export class Api {
  // Kept in memory only.
  key = "";
  #known = {};

  // What is served now, which a restart may have changed: the text generator of that name, or else the first.
  // `naming` has the fields that send a request to it. It is null if no model generates text.
  async served(signal, wanted) {
    const response = await this.#fetch("v1/models", null, signal);
    const { data: models } = await response.json().catch(explaining("the answer is not the server's. Does a proxy want a login?"));
    const generators = models.filter(({ task }) => task === "generate");
    if (!generators.length) return { models, generators, naming: null };
    const { id: name, system_fingerprint: fingerprint } = generators.find(({ id }) => id === wanted) ?? generators[0];
    const naming = models.length > 1 ? { model: name } : {};
    const canChat = fingerprint === this.#known.fingerprint ? this.#known.canChat : await this.#canChat(naming, signal);
    this.#known = { fingerprint, canChat };
    return { models, generators, naming, name, fingerprint, canChat };
  }

  // Tokenizing a chat fails if the model has no template.
  async #canChat(naming, signal) {
    try {
      await this.#fetch("tokenize", { ...naming, messages: [{ role: "user", content: "Hello" }] }, signal);
      return true;
    } catch (error) {
      if (error.status === 400) return false;
      throw error;
    }
  }

  // Yields a step for each token, in one form for both routes.
  async *stream({ path, body }, signal) {
    const response = await this.#fetch(path, { ...body, stream: true }, signal);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let unread = "";
    for (;;) {
      const { done, value } = await reader.read().catch(explaining(CUT_OFF));
      if (done) throw new Error(CUT_OFF);
      const lines = (unread + value).split("\n");
      unread = lines.pop();
      for (const line of lines.filter((each) => each.startsWith("data: "))) {
        if (line === "data: [DONE]") return;
        const chunk = JSON.parse(line.slice("data: ".length));
        if (chunk.error) throw new ApiError(chunk.error);
        yield* chunk.choices.map(asStep);
      }
    }
  }

  asCurl({ path, body }) {
    const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
    return [
      `curl ${quoted(BASE + path)}`,
      ...(this.key ? ['-H "Authorization: Bearer $ELINVAR_API_KEY"'] : []),
      "-H 'Content-Type: application/json'",
      `-d ${quoted(asJson(body))}`,
    ].join(" \\\n  ");
  }

  async #fetch(path, body, signal) {
    // Behind a proxy, the second shows the server that its own page is calling.
    const headers = { "Content-Type": "application/json", "X-Elinvar-Playground": "1" };
    // A header holds bytes. Authorization is left to a proxy that has a login of its own.
    if (this.key) headers["X-Api-Key"] = String.fromCharCode(...new TextEncoder().encode(this.key));
    const sent = body ? { method: "POST", body: asJson(body) } : {};
    const response = await fetch(BASE + path, { ...sent, headers, signal }).catch(explaining(UNREACHABLE));
    if (response.ok) return response;
    const said = await response.json().catch(() => null);
    if (said?.error?.message) throw new ApiError(said.error, response.status);
    const cause = GATEWAY_STATUSES.includes(response.status) ? `: ${UNREACHABLE}` : ` ${response.statusText}`;
    throw new Error(`a proxy answered ${response.status}${cause}`);
  }
}

// Replaces the browser's own error, which tells a user nothing.
function explaining(message) {
  return (error) => {
    throw error.name === "AbortError" ? error : new Error(message);
  };
}

// A seed is kept as its digits, since a number holds only 53 of its 64 bits.
function asJson({ seed, ...rest }) {
  const json = JSON.stringify(rest);
  return seed === undefined ? json : `${json.slice(0, -1)},"seed":${seed}}`;
}

function asStep({ index, text, delta, logprobs, finish_reason, seed }) {
  return {
    index,
    seed,
    text: text ?? delta.content ?? "",
    reasoning: delta?.reasoning_content ?? "",
    score: logprobs && (logprobs.content ? chatScore(logprobs.content[0]) : completionScore(logprobs)),
    finishReason: finish_reason,
    time: performance.now(),
  };
}

function chatScore(entry) {
  if (!entry) return null;
  const top = entry.top_logprobs.map(({ token, logprob }) => [token, logprob]);
  return { token: entry.token, logprob: entry.logprob, top };
}

function completionScore({ tokens, token_logprobs, top_logprobs }) {
  if (!tokens?.length) return null;
  return { token: tokens[0], logprob: token_logprobs[0], top: Object.entries(top_logprobs[0]) };
}
