"""Answers several questions in this process, with no server."""

from elinvar import LLM, SamplingParams

QUESTIONS = ["Why is the sea salty?", "What is a hairspring?", "Name three rivers."]

llm = LLM("HuggingFaceTB/SmolLM2-360M-Instruct", quantization="int8")
chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
results = llm.chat(chats, SamplingParams(temperature=0.7, seed=1, max_tokens=60))

for question, result in zip(QUESTIONS, results, strict=True):
    answer = result.outputs[0]
    print(f"{question}\n{answer.text}\n[{answer.finish_reason}]\n")
