"""Runs the manual's recipe on the real TRL: scripted_trl.py ADDRESS RECIPE. Writes outcomes.json.

The model is tiny and random. It learns as any does, but speaks from a script, or it would call no tool.
"""

import itertools
import json
import os
import signal
import sys
from pathlib import Path

import tokenizers
import torch
from datasets import Dataset
from transformers import PreTrainedTokenizerFast, Qwen2Config, Qwen2ForCausalLM
from trl import GRPOConfig
from trl.chat_template_utils import qwen2_5_chat_template

from farm_client import FarmError
from farm_client.farms.address import parse
from farm_client.farms.connection import Connection

ADDRESS, RECIPE = sys.argv[1:]
MEND = "echo 'from statistics import median' > stats.py"


def save_model(folder):
    """With a token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({text: id for id, text in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=qwen2_5_chat_template,
    )
    tokenizer.save_pretrained(folder)
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    config = Qwen2Config(
        vocab_size=len(tokenizer), hidden_size=8, intermediate_size=8, num_hidden_layers=1, **heads
    )
    Qwen2ForCausalLM(config).save_pretrained(folder)
    return tokenizer


def calling(command):
    return f"<tool_call>\n{json.dumps({'name': 'run', 'arguments': {'command': command}})}\n</tool_call>"


def train(tokenizer, first_command):
    """Each batch has two episodes of three turns. Before the second turn, their workers are killed."""
    turns = itertools.cycle([[calling(first_command)] * 2, [calling(MEND), calling("\0")], ["Done."] * 2])
    outcome = {"error": None, "seen": "", "workers": []}

    def generate(input_ids, **_):
        texts = next(turns)
        workers = Connection(parse(ADDRESS)).call("status", 30)["workers"]
        held = [one for one in workers if one["lease"] and one["state"] == "held"]
        outcome["workers"].append(len(held))
        outcome["seen"] += "".join(tokenizer.batch_decode(input_ids))
        for worker in held if calling(MEND) in texts else ():
            os.kill(worker["pid"], signal.SIGKILL)
        said = tokenizer([text + tokenizer.eos_token for text in texts], padding=True, padding_side="right")
        return torch.cat([input_ids, torch.tensor(said["input_ids"])], 1)

    model = Qwen2ForCausalLM.from_pretrained("model")
    model.generate, before = generate, model.lm_head.weight.clone()
    config = GRPOConfig(
        "run",
        max_steps=2,
        num_generations=2,
        per_device_train_batch_size=2,
        max_completion_length=1000,
        learning_rate=0.01,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
    )
    dataset = Dataset.from_list([{"prompt": [{"role": "user", "content": "Task: "}]}] * 2)
    names = {"address": ADDRESS, "model": model, "config": config, "dataset": dataset}
    try:
        exec(RECIPE, names)
    except FarmError as error:
        outcome["error"] = str(error)
    outcome["rewards"] = [line["reward"] for line in names["trainer"].state.log_history if "reward" in line]
    return outcome | {"learned": not torch.equal(before, model.lm_head.weight)}


tokenizer = save_model("model")
# The second command's output differs in a replay, so the crash loses its episodes.
outcomes = [train(tokenizer, command) for command in ("echo first-$(echo result)", "date +%N")]
Path("outcomes.json").write_text(json.dumps(outcomes))
