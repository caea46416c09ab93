// Calls the server that sent this page. Paths are relative, so a proxy may add a prefix.

class ApiError extends Error {
  constructor({ message, code }) {
    super(message);
    this.status = code;
  }
}

export class Api {
  // Kept in memory only.
  key = "";

  async model() {
    return (await (await this.#fetch("v1/models")).json()).data[0].id;
  }

  // Tokenizing a chat fails if the model has no template.
  async canChat() {
    try {
      await this.#fetch("tokenize", { messages: [{ role: "user", content: "Hello" }] });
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
      const { done, value } = await reader.read();
      if (done) throw new Error("the connection closed before the answer ended");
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
      `curl ${quoted(new URL(path, location.href).href)}`,
      ...(this.key ? ['-H "Authorization: Bearer $ELINVAR_API_KEY"'] : []),
      "-H 'Content-Type: application/json'",
      `-d ${quoted(JSON.stringify(body))}`,
    ].join(" \\\n  ");
  }

  async #fetch(path, body, signal) {
    const headers = { "Content-Type": "application/json" };
    if (this.key) headers.Authorization = `Bearer ${this.key}`;
    const response = await fetch(path, body ? { method: "POST", body: JSON.stringify(body), headers, signal } : { headers });
    if (response.ok) return response;
    const said = await response.json().catch(() => ({}));
    throw new ApiError(said.error ?? { message: `the server answered ${response.status}`, code: response.status });
  }
}

function asStep({ index, text, delta, logprobs, finish_reason, seed }) {
  return {
    index,
    seed,
    text: text ?? delta.content ?? "",
    reasoning: delta?.reasoning_content ?? "",
    score: logprobs && (logprobs.content?.[0] ?? completionScore(logprobs)),
    finishReason: finish_reason,
    time: performance.now(),
  };
}

function completionScore({ tokens, token_logprobs, top_logprobs }) {
  if (!tokens?.length) return null;
  const others = Object.entries(top_logprobs[0]).map(([token, logprob]) => ({ token, logprob }));
  return { token: tokens[0], logprob: token_logprobs[0], top_logprobs: others };
}
