// Part of real_agents.py, which puts the manual's lines that make `model` before these.
import { readFileSync } from "node:fs";
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [provider, mode, prompt] = process.argv.slice(2);
const settings = { baseURL: "http://127.0.0.1:8000/v1", apiKey: "unused", name: "elinvar" };
const models = {
  openai: model,
  anthropic: createAnthropic(settings)("local"),
  "openai-compatible": createOpenAICompatible(settings)("local"),
};
const readNote = tool({
  description: "Reads the note.",
  inputSchema: z.object({ path: z.string() }),
  execute: async () => readFileSync("note.txt", "utf8"),
});

const result = await { generate: generateText, stream: streamText }[mode]({
  model: models[provider],
  prompt,
  tools: { readNote },
  stopWhen: stepCountIs(3),
  maxOutputTokens: 1000,
});
console.log(await result.text);
