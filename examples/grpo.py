"""Trains SmolLM2-135M with TRL's GRPO on a CPU, with rollouts from Elinvar, to answer sums briefly.

    pip install trl peft
    mkdir runs
    elinvar serve HuggingFaceTB/SmolLM2-135M-Instruct --allow-updates runs
    python examples/grpo.py runs

Before each step the adapter is saved, and loaded into the server. Two runs from one seed print the same
digests of their rollouts, whatever else the server is doing.
"""

import argparse
import hashlib
import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import requests
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, set_seed
from trl import GRPOConfig, GRPOTrainer

QUESTIONS_PER_STEP = 4
GROUP = 8
MAX_TOKENS = 24


def sums(seed: int) -> Dataset:
    pairs = [(a, b) for a in range(10) for b in range(10)]
    random.Random(seed).shuffle(pairs)
    system = {"role": "system", "content": "Be brief."}
    return Dataset.from_list(
        [
            {"prompt": [system, {"role": "user", "content": f"What is {a} + {b}?"}], "sum": a + b}
            for a, b in pairs
        ]
    )


def reward(completions: list, sum: list[int], **columns: object) -> list[float]:
    """Half is for ending on the right number, and half for saying little."""
    rewards = []
    for (message,), right in zip(completions, sum, strict=True):
        is_right = re.findall(r"\d+", message["content"])[-1:] == [str(right)]
        rewards.append(0.5 * is_right + 0.5 * max(0, 1 - len(message["content"]) / 60))
    return rewards


class Rollouts:
    """TRL's `rollout_func`."""

    def __init__(self, url: str, folder: Path, seed: int) -> None:
        self.url = url
        self.name = f"policy-{seed}"
        self.folder = folder.resolve() / self.name
        self.seeds = random.Random(seed)
        self.digest = hashlib.sha256()

    def __call__(self, prompts: list, trainer: GRPOTrainer) -> dict[str, list]:
        trainer.model.save_pretrained(self.folder, save_embedding_layers=False)
        self.post("/v1/load_lora_adapter", lora_name=self.name, lora_path=str(self.folder), load_inplace=True)
        # TRL repeats each question for its group.
        rollouts = self.sample(
            trainer.processing_class.apply_chat_template(prompts[::GROUP], add_generation_prompt=True)[
                "input_ids"
            ]
        )
        self.digest.update(json.dumps(rollouts).encode())
        return rollouts

    def sample(self, questions: list[list[int]]) -> dict[str, list]:
        def group(prompt: list[int], seed: int) -> list[dict]:
            settings = {"n": GROUP, "max_tokens": MAX_TOKENS, "logprobs": 0, "return_token_ids": True}
            reply = self.post("/v1/completions", model=self.name, prompt=prompt, seed=seed, **settings)
            return reply.json()["choices"]

        seeds = [self.seeds.getrandbits(63) for _ in questions]
        with ThreadPoolExecutor(len(questions)) as pool:
            choices = [choice for each in pool.map(group, questions, seeds) for choice in each]
        return {
            "prompt_ids": [choice["prompt_token_ids"] for choice in choices],
            "completion_ids": [choice["token_ids"] for choice in choices],
            "logprobs": [choice["logprobs"]["token_logprobs"] for choice in choices],
        }

    def post(self, path: str, **body: object) -> requests.Response:
        reply = requests.post(self.url + path, json=body)
        if not reply.ok:
            raise SystemExit(reply.text)
        return reply


class Progress(PrinterCallback):
    def __init__(self, rollouts: Rollouts) -> None:
        self.rollouts = rollouts

    def on_log(self, args, state, control, logs, **others) -> None:
        if "reward" in logs:
            digest = self.rollouts.digest.hexdigest()[:16]
            print(f"step {state.global_step}: reward {logs['reward']:.3f}, rollouts {digest}", flush=True)


@torch.no_grad()
def compare(trainer: GRPOTrainer, rollouts: Rollouts, questions: list) -> None:
    """Samples from the trainer's policy in both ways, and has the trainer score Elinvar's rollouts."""
    model = trainer.model.eval()
    prompts = [question for question in questions for _ in range(GROUP)]
    rollouts(prompts[:GROUP], trainer)
    inputs = trainer.processing_class.apply_chat_template(
        prompts, add_generation_prompt=True, return_tensors="pt"
    )
    rollouts.post("/reset_prefix_cache")

    started = time.perf_counter()
    ours = rollouts.sample(inputs["input_ids"][::GROUP].tolist())
    our_rate = sum(map(len, ours["completion_ids"])) / (time.perf_counter() - started)
    started = time.perf_counter()
    theirs = model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=MAX_TOKENS, use_cache=True)
    seconds = time.perf_counter() - started
    is_end = theirs[:, inputs["input_ids"].shape[1] :] == trainer.processing_class.eos_token_id
    their_rate = (is_end.cumsum(1) - is_end.int() == 0).sum() / seconds
    print(f"tokens a second: Elinvar {our_rate:.0f}, Transformers' generate {their_rate:.0f}")

    gaps = []
    for prompt, completion, logprobs in zip(*ours.values(), strict=True):
        logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        gaps += (
            (logits.log_softmax(-1)[range(len(completion)), completion] - torch.tensor(logprobs))
            .abs()
            .tolist()
        )
    print(
        f"the trainer's log-probabilities differ by {sum(gaps) / len(gaps):.5f}, at most by {max(gaps):.5f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="the folder of --allow-updates")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    set_seed(options.seed)
    rollouts = Rollouts(options.url, options.folder, options.seed)
    dataset = sums(options.seed)
    trainer = GRPOTrainer(
        model=requests.get(f"{options.url}/v1/models").json()["data"][0]["id"],
        reward_funcs=reward,
        train_dataset=dataset,
        rollout_func=rollouts,
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
        args=GRPOConfig(
            output_dir=str(options.folder),
            model_init_kwargs={"dtype": torch.float32},
            per_device_train_batch_size=QUESTIONS_PER_STEP * GROUP,
            num_generations=GROUP,
            max_completion_length=MAX_TOKENS,
            max_steps=options.steps,
            learning_rate=3e-4,
            seed=options.seed,
            use_cpu=True,
            bf16=False,
            activation_checkpointing=False,
            logging_steps=1,
            disable_tqdm=True,
            save_strategy="no",
            report_to="none",
        ),
    )
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(Progress(rollouts))
    compare(trainer, rollouts, dataset[:QUESTIONS_PER_STEP]["prompt"])
    trainer.train()
    compare(trainer, rollouts, dataset[:QUESTIONS_PER_STEP]["prompt"])


if __name__ == "__main__":
    main()
