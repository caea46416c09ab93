"""Says what stands here for a flag or a command that people know from vLLM, llama.cpp or Ollama."""

from collections.abc import Iterator, Sequence

from cyclopts import App, CycloptsError, CycloptsPanel

from elinvar.cli.terminal import escaped

# Each of our flags, with the others' names for it.
_RENAMED = {
    "--max-model-len": "-c --ctx-size --context-length --context-size --num-ctx --max-seq-len",
    "--max-num-seqs": "-np --parallel",
    "--max-num-batched-tokens": "-b --batch-size -ub --ubatch-size",
    "--threads": "-t -tb --threads-batch",
    "--tensor-parallel-size": "-tp --tp --tp-size",
    "--pipeline-parallel-size": "-pp",
    "--replicas": "-dp --data-parallel-size",
    "--served-model-name": "-a --alias",
    "--draft-model": "-md --model-draft --speculative-model",
    "--chat-template": "--chat-template-file",
    "--quantization": "-q --quantize",
    "--ssl-keyfile": "--ssl-key-file",
    "--ssl-certfile": "--ssl-cert-file",
    "--no-enable-prefix-caching": "--no-cache-prompt --disable-prefix-caching",
    "--log-prompts": "--enable-log-requests",
    "--prefix-cache-dir": "--prompt-cache --slot-save-path",
    "--prompt": "-p",
    "--system": "-sys --system-prompt",
    "--temperature": "--temp",
    "--max-tokens": "-n --n-predict --predict --max-new-tokens",
    "--repetition-penalty": "--repeat-penalty",
    "--typical-p": "--typical",
    "--seed": "-s",
    "--stop": "-r --reverse-prompt",
    "--json-schema": "-j -jf --json-schema-file",
    "--input": "-i --input-file",
    "--output": "--output-file",
    "--url": "--base-url --api-base --server",
}
_EXPLAINED = {
    "is not needed: weights stay as they are stored, and sums are fp32. For speed, use --quantization": (
        "--dtype --torch-dtype"
    ),
    "is not needed: no code from a model's folder is ever run": "--trust-remote-code",
    "is not needed: the model's files say what they are": "--load-format --tokenizer-mode --config-format",
    "is not needed: the model's chat template is always used": "--jinja",
    "is not needed: the formats of tool calls and of thinking are found in the chat template": (
        "--enable-auto-tool-choice --tool-call-parser --reasoning-parser --reasoning-format"
    ),
    "is not needed: that is always on": "--enable-chunked-prefill -cb --cont-batching --metrics",
    "is not needed: there is one way to do that, and no setting for it": (
        "--enforce-eager -fa --flash-attn --block-size --swap-space --mlock --no-mmap "
        "--guided-decoding-backend --distributed-executor-backend --compilation-config"
    ),
    "is not needed: prompts are logged only with --log-prompts": "--disable-log-requests",
    "has no equivalent: a model runs wholly on the CPU, or with --device cuda wholly on the GPU": (
        "-ngl --gpu-layers --n-gpu-layers --cpu-offload-gb"
    ),
    "has no equivalent: --kv-cache-tokens sets the size of the KV cache": (
        "--gpu-memory-utilization --kv-cache-memory-bytes --mem-fraction-static"
    ),
    "has no equivalent: --kv-cache-dtype f16 or int8 sets both keys and values": (
        "-ctk -ctv --cache-type-k --cache-type-v"
    ),
    "has no equivalent: use --speculate ngram, --speculate mtp or --draft-model": (
        "--speculative-config --num-speculative-tokens --draft --draft-max --draft-min"
    ),
    "has no equivalent: give the model without a flag, as a folder, a .gguf file, owner/name, "
    "or owner/name/file.gguf": "-m --model-path --model-id -hf -hfr --hf-repo -hff --hf-file",
    "has no equivalent: set HF_HOME": "--download-dir",
    "has no equivalent: set HF_TOKEN": "--hf-token -hft",
    "has no equivalent: use --api-key, or the variable ELINVAR_API_KEY": "--api-key-file",
    "has no equivalent: pipe the file into `elinvar generate`": "-f --file",
    'has no equivalent: use --system "$(cat FILE)"': "-sysf --system-prompt-file",
    "has no equivalent: `elinvar chat` holds a conversation": "-cnv --conversation --interactive",
    "has no equivalent: each request gives its own": "--grammar --grammar-file --chat-template-kwargs",
    "is not supported: change the model's config.json instead": (
        "--rope-scaling --rope-theta --rope-scale --rope-freq-base --rope-freq-scale --hf-overrides"
    ),
    "has no equivalent: give the folder that PEFT saved, as --lora-modules NAME=FOLDER": (
        "--lora --lora-scaled --lora-paths"
    ),
    "is not needed: --lora-modules and --allow-updates take adapters of any rank, and any number of them": (
        "--enable-lora --max-lora-rank --max-loras --max-cpu-loras --max-loras-per-batch"
    ),
    "is not supported: only text is read": "--mmproj --limit-mm-per-prompt",
    "is not needed: a model's files say what it is for, and --task embed or --task rerank overrules them": (
        "--embedding --embeddings --is-embedding --rerank --reranking --runner --convert"
    ),
    "has no equivalent: a model pools as its 1_Pooling/config.json or its GGUF metadata says": (
        "--pooling --pooler-config --override-pooler-config"
    ),
    "has no equivalent: each request asks for truncation itself": "--auto-truncate",
    "has no equivalent: list the models, as in `elinvar serve A B`; --memory-gb bounds those in memory": (
        "--models-dir --models-max --models-preset"
    ),
}
_VALUES = {
    "--quantization": (
        "awq awq_marlin gptq gptq_marlin marlin compressed-tensors fp8 gguf",
        "is not needed for a model that is stored so. To quantize another, use int8 or int4",
    ),
    "--kv-cache-dtype": (
        "auto fp8 fp8_e4m3 fp8_e5m2 q8_0 bfloat16 float16",
        "has no equivalent: the default is f16, and int8 halves it",
    ),
    "--task": (
        "auto embedding embeddings score reranking classify reward",
        "has no equivalent: the tasks are generate, embed and rerank, and the model's files give the default",
    ),
    "--device": ("auto gpu", "has no equivalent: the default is cpu, and the other is cuda"),
    "--max-model-len": ("auto -1", "is not needed: the default is the model's own limit"),
}
_COMMANDS = {
    "run": "use `elinvar chat MODEL`, or for one answer `elinvar generate`",
    "pull": "each command downloads its model when it first needs it",
    "complete": "use `elinvar generate`",
    "run-batch": "use `elinvar batch MODEL INPUT -o OUTPUT`",
    "quantize": "use `elinvar convert MODEL -o FOLDER --quantization int8`",
}
_OUR_NAMES = {name: ours for ours, names in _RENAMED.items() for name in names.split()}
_EXPLANATIONS = {name: text for text, names in _EXPLAINED.items() for name in names.split()}
_MODEL_COMMANDS = ("serve", "chat", "generate", "batch", "convert")


def explain(app: App, words: Sequence[str], error: CycloptsError) -> object:
    """What to show for a command line that cannot be parsed: all hints at once, or the parser's error."""
    hints = list(hints_for(app, words))
    return CycloptsPanel(escaped("\n".join(hints)) if hints else error)


def hints_for(app: App, words: Sequence[str]) -> Iterator[str]:
    command = words[0] if words else ""
    if command in _COMMANDS:
        yield f"There is no command {command}: {_COMMANDS[command]}."
    if command not in _MODEL_COMMANDS:
        return
    flags = {each: _flags_of(app, each) for each in _MODEL_COMMANDS}
    for word, following in zip(words, [*words[1:], ""], strict=True):
        name, equals, value = word.partition("=")
        name = name.replace("_", "-")
        if name not in flags[command]:
            if hint := _hint(name, command, flags):
                yield f"{name} {hint}."
        elif name in _VALUES:
            value = value if equals else following
            values, hint = _VALUES[name]
            if value in values.split():
                yield f"{name} {value} {hint}."


def _hint(name: str, command: str, flags: dict[str, set[str]]) -> str | None:
    if name in _EXPLANATIONS:
        return _EXPLANATIONS[name]
    ours = _OUR_NAMES.get(name, name)
    if ours in flags[command]:
        return f"is called {ours} here"
    owners = [each for each in _MODEL_COMMANDS if ours in flags[each]]
    if not owners:
        return None
    if command == "serve" and "chat" in owners and "batch" in owners:
        return "is not the server's to set: each request gives its own"
    if command == "chat" and ours in ("--host", "--port"):
        return "is not a flag of chat: give a running server as in `elinvar chat http://127.0.0.1:8000`"
    called = "" if ours == name else f", as {ours}"
    return f"is not for {command}, but for {' and '.join(owners)}{called}"


def _flags_of(app: App, command: str) -> set[str]:
    arguments = app[command].assemble_argument_collection(default_parameter=app.default_parameter)
    return {name for argument in arguments for name in argument.names if name.startswith("-")}
