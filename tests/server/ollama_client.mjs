// Calls a server with Ollama's JavaScript client, and prints what came back. Its argument is the server's URL.
import { Ollama } from "ollama";

const ollama = new Ollama({ host: process.argv[2] });
const tools = [{ type: "function", function: { name: "weather", parameters: { type: "object" } } }];
const messages = [{ role: "user", content: "Is it warm?" }];

const calls = [];
for await (const part of await ollama.chat({ model: "agent:3b", messages, tools, stream: true })) {
  calls.push(...(part.message.tool_calls ?? []));
}
messages.push({ role: "assistant", content: "", tool_calls: calls });
messages.push({ role: "tool", tool_name: "weather", content: "21 degrees" });

const pulled = [];
for await (const part of await ollama.pull({ model: "embed", stream: true })) {
  pulled.push(part.status);
}
const refusal = (promise) => promise.then(() => null, (error) => [error.status_code, error.message]);

console.log(
  JSON.stringify({
    calls: calls.map((call) => call.function),
    answer: (await ollama.chat({ model: "agent:3b", messages, tools })).message.content,
    thinking: (await ollama.generate({ model: "agent:3b", prompt: "Ponder", think: true })).thinking,
    vectors: (await ollama.embed({ model: "embed", input: ["one"] })).embeddings,
    names: (await ollama.list()).models.map((model) => model.name),
    capabilities: (await ollama.show({ model: "embed" })).capabilities,
    pulled,
    unknown: await refusal(ollama.chat({ model: "other", messages, stream: true })),
    deleted: await refusal(ollama.delete({ model: "embed" })),
  }),
);
