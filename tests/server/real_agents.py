"""Runs Codex, Claude Code, opencode and the Vercel AI SDK, unmodified, with the settings in docs/agents.md.

Each calls a tool, really runs it, and gets an answer that depends on the result. The server is real, and
its model follows a script. All run with no network but loopback, in a scratch home and work folder.
The agents are large, so this is no part of the suite. In a folder outside the repository:

    npm install --ignore-scripts @openai/codex @anthropic-ai/claude-code opencode-ai \\
        ai @ai-sdk/openai @ai-sdk/anthropic @ai-sdk/openai-compatible zod

and then here:

    python -m tests.server.real_agents FOLDER [beginnings of the names of runs]
"""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.processes import isolated
from tests.support.scripted import call, write_scripted_model
from tests.support.server import COMMAND, running

MANUAL = (Path(__file__).parents[2] / "docs/agents.md").read_text()
NOTE = "The code word is quince."
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
PATCH = "*** Begin Patch\n*** Add File: new.txt\n+Oil the gears.\n*** End Patch\n"
SAW_NOTE = "It is quince."
SAW_PATCH = "I added it."
SAW_GOAL = "There is no goal."
SAW_NO_JOB = "There is no job."
SAW_NO_IMAGE = "I see nothing."
_INSIDE = "--inside-namespace"


@dataclass(frozen=True)
class Run:
    command: list[str]
    """The prompt follows it."""
    reply: list[str]
    """The model's reply to the prompt."""
    answer: str = SAW_NOTE


def runs(work):
    codex = ["codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write"]
    codex += ["-c", "sandbox_workspace_write.exclude_slash_tmp=true", "-c", "approval_policy=never"]
    claude = ["claude", "--permission-mode", "dontAsk", "--print"]
    opencode = ["opencode", "run"]
    thought = ["<think>", "The note has it.", "</think>"]
    code = 'text(await tools.exec_command({cmd: "cat note.txt"}))'
    table = {
        "codex": Run(codex, call("exec_command", cmd="cat note.txt")),
        "codex, namespace": Run(codex, call("goals__get_goal"), SAW_GOAL),
        "codex, image": Run(codex, call("view_image", path="pixel.png"), SAW_NO_IMAGE),
        "codex, custom tool": Run([*codex, "-m", "gpt-5.5"], call("apply_patch", input=PATCH), SAW_PATCH),
        "codex, search": Run([*codex, "-m", "gpt-5.5"], call("tool_search", query="get goal"), SAW_GOAL),
        "codex, code": Run([*codex, "-m", "gpt-6-sol"], call("exec", input=code)),
        "claude": Run(claude, [*thought, *call("Read", file_path=str(work / "note.txt"))]),
        "claude, image": Run(claude, call("Read", file_path=str(work / "pixel.png")), SAW_NO_IMAGE),
        "claude, search": Run(claude, call("ToolSearch", query="select:CronList"), SAW_NO_JOB),
        "opencode": Run(opencode, call("read", filePath="note.txt")),
        "opencode, image": Run(opencode, call("read", filePath="pixel.png"), SAW_NO_IMAGE),
    }
    for provider in ("openai", "anthropic", "openai-compatible"):
        for mode in ("generate", "stream"):
            reply = ["I will look.", *call("readNote", path="note.txt")]
            table[f"ai, {provider}, {mode}"] = Run(["node", "agent.mjs", provider, mode], reply)
    return table


# What the model does about each result.
REACTIONS = {
    NOTE: SAW_NOTE,
    "A new.txt": SAW_PATCH,
    '"goal":null': SAW_GOAL,
    "You can now call: CronList": call("CronList"),
    "No scheduled jobs": SAW_NO_JOB,
    "You can now call: goals__": call("goals__get_goal"),
    "[image left out": SAW_NO_IMAGE,
    "does not support image input": SAW_NO_IMAGE,
}


def setting(agent):
    """The first code block under an agent's heading in the manual."""
    return re.search(rf"### {agent}\n.*?```\w+\n(.*?)```", MANUAL, re.DOTALL)[1]


def set_up(modules, home, work):
    """Writes the files and the settings, and returns the agents' environment."""
    programs = home / "bin"
    for folder in (programs, home / ".codex", work):
        folder.mkdir(parents=True)
    (programs / "node").symlink_to(shutil.which("node"))
    (programs / "codex").symlink_to(modules / ".bin/codex")
    # The install scripts only put these in place, and one would run its agent outside the namespace.
    (programs / "claude").symlink_to(min(modules.glob("@anthropic-ai/claude-code-*/claude")))
    (programs / "opencode").symlink_to(min(modules.glob("opencode-*/bin/opencode")))
    (work / "note.txt").write_text(NOTE + "\n")
    (work / "pixel.png").write_bytes(base64.b64decode(PIXEL))
    (home / ".codex/config.toml").write_text(setting("Codex"))
    (work / "opencode.json").write_text(setting("opencode"))
    (work / "node_modules").symlink_to(modules)
    program = Path(__file__).with_name("ai_sdk_agent.mjs").read_text()
    (work / "agent.mjs").write_text(setting("The Vercel AI SDK") + program)
    return {
        **dict(re.findall(r"export (\w+)=(.*)", setting("Claude Code"))),
        "PATH": f"{programs}:{os.defpath}",
        "HOME": str(home),
        "PWD": str(work),
        "OPENCODE_PERMISSION": json.dumps(dict.fromkeys(["bash", "edit", "webfetch"], "deny")),
    }


def check(name, run, server, work, environment):
    """Prints the outcome, with each turn's prompt and cached tokens, and returns whether it is right."""
    start = len(server.log())
    result = subprocess.run(
        [*run.command, f"[{name}]"],
        cwd=work,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    lines = [json.loads(line) for line in server.log()[start:].splitlines()]
    turns = [(line["cached_tokens"], line["prompt_tokens"]) for line in lines if line["message"] == "request"]
    is_right = result.returncode == 0 and run.answer in result.stdout and len(turns) >= 2
    # A search changes the tools, which stand at the prompt's start.
    if is_right and "search" not in name:
        (_, before), (cached, _) = turns[-2:]
        is_right = cached >= before - 64
    counts = ", ".join(f"{cached} of {prompt}" for cached, prompt in turns)
    print(f"{'ok' if is_right else 'FAILED'}: {name}; tokens from the cache: {counts}", flush=True)
    if not is_right:
        print(result.stdout[-2000:], result.stderr[-600:], *lines, sep="\n")
    return is_right


def main(folder, *wanted):
    # Codex does not take a home in /tmp.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        home, work = Path(scratch, "home"), Path(scratch, "work")
        environment = set_up(Path(folder).resolve() / "node_modules", home, work)
        chosen = {name: run for name, run in runs(work).items() if name.startswith(wanted or "")}
        script = {f"[{name}]": run.reply for name, run in chosen.items()} | REACTIONS
        model = write_scripted_model(Path(scratch, "model"), script)
        flags = ["--served-model-name", "local", "--log-format", "json", "--threads", "1"]
        with running([*COMMAND, "serve", str(model), *flags]) as server:
            outcomes = [check(name, run, server, work, environment) for name, run in chosen.items()]
    return 0 if outcomes and all(outcomes) else 1


if __name__ == "__main__":
    if sys.argv[1:2] == [_INSIDE]:
        sys.exit(main(*sys.argv[2:]))
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sys.exit(subprocess.call(isolated(sys.executable, "-m", __spec__.name, _INSIDE, *sys.argv[1:])))
