"""Answers a question from a folder of text: indexes it, retrieves, reranks and answers, on one server.

    elinvar serve chat=HuggingFaceTB/SmolLM2-360M-Instruct \\
        embed=sentence-transformers/all-MiniLM-L6-v2 rerank=cross-encoder/ms-marco-MiniLM-L6-v2
    python examples/ask_folder.py FOLDER "A question?"
"""

import argparse
import sys
import textwrap
from pathlib import Path

import numpy as np
import openai

PASSAGE_CHARS = 600
TEXTS_PER_REQUEST = 256
RETRIEVED = 20
KEPT = 3

parser = argparse.ArgumentParser(description="Answers a question from a folder's .txt and .md files.")
parser.add_argument("folder", type=Path)
parser.add_argument("question")
parser.add_argument("--url", default="http://127.0.0.1:8000")
arguments = parser.parse_args()
client = openai.OpenAI(base_url=f"{arguments.url}/v1", api_key="unused")


def read_passages(folder: Path) -> list[tuple[Path, str]]:
    """Each paragraph with its file. A long one is cut into several."""
    return [
        (path, passage)
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in (".txt", ".md") and path.is_file()
        for paragraph in path.read_text("utf-8-sig", errors="replace").split("\n\n")
        for passage in textwrap.wrap(paragraph, PASSAGE_CHARS)
    ]


def embed(texts: list[str]) -> np.ndarray:
    """A text has the same vector in any batch, so an index can be built in parts, or added to later."""
    vectors = []
    for start in range(0, len(texts), TEXTS_PER_REQUEST):
        # A passage of code or numbers may be too long for the model. Its start then stands for it.
        reply = client.embeddings.create(
            model="embed",
            input=texts[start : start + TEXTS_PER_REQUEST],
            extra_body={"truncate_prompt_tokens": -1},
        )
        vectors += [item.embedding for item in reply.data]
    return np.array(vectors)


def rerank(query: str, texts: list[str]) -> list[int]:
    """The places of the best texts, best first."""
    body = {
        "model": "rerank",
        "query": query,
        "documents": texts,
        "top_n": KEPT,
        "truncate_prompt_tokens": -1,
    }
    return [result["index"] for result in client.post("/rerank", body=body, cast_to=object)["results"]]


passages = read_passages(arguments.folder)
if not passages:
    sys.exit(f"{arguments.folder} has no text in .txt or .md files")
index = embed([text for _, text in passages])

# The vectors have length 1, so their products are cosines.
cosines = index @ embed([arguments.question])[0]
retrieved = [passages[place] for place in np.argsort(-cosines, kind="stable")[:RETRIEVED]]
best = [retrieved[place] for place in rerank(arguments.question, [text for _, text in retrieved])]

# A small model attends most to what comes last.
sources = "\n\n".join(text for _, text in reversed(best))
prompt = f"{sources}\n\nAnswer from the text above, in one sentence: {arguments.question}"
answer = client.chat.completions.create(
    model="chat", messages=[{"role": "user", "content": prompt}], temperature=0, max_tokens=100
)
print(answer.choices[0].message.content)
print("Sources:", ", ".join(dict.fromkeys(str(path.relative_to(arguments.folder)) for path, _ in best)))
