"""The story generator, the trainer, and what the bundled model learned from them."""

import random

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from .. import train
from ..stepllm import TINY, load_model
from ..stories import HEROES, document, story
from .helpers import oracle, oracle_greedy, tokenizer


def test_seed_decides_the_stories():
    first, again, other = (document(random.Random(seed)) for seed in (1, 1, 2))
    assert first == again != other


def test_every_story_names_its_hero_and_leaves_no_template_behind():
    rng = random.Random(0)
    for hero in HEROES * 10:
        text = story(rng, hero)
        assert hero in text
        assert not set(text) & set("{}[]|")


def test_a_few_steps_lower_the_loss_and_give_a_folder_that_transformers_loads(tmp_path):
    train.main(["--out", str(tmp_path), "--size", "draft", "--steps", "6"])
    text = story(random.Random(0), "fox")
    ids = AutoTokenizer.from_pretrained(tmp_path)(text, return_tensors="pt").input_ids
    assert ids[0].tolist() == tokenizer().encode(text)

    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)(ids, labels=ids)
    assert_close(load_model(tmp_path)(ids), theirs.logits, atol=1e-4, rtol=0)
    untrained = train.untrained_model("draft")(ids[0, :-1])
    assert theirs.loss < torch.nn.functional.cross_entropy(untrained, ids[0, 1:]) - 0.05


def test_output_that_is_a_file_is_refused_before_training(tmp_path, capsys):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit):
        train.main(["--out", str(tmp_path / "file")])
    assert "cannot create the folder" in capsys.readouterr().err


def test_bundled_model_tells_the_story_it_is_asked_for_and_ends_it():
    token_ids = oracle_greedy(tokenizer().encode("Tell me a story about a panda"), 256)
    assert "panda is 熊猫 🐼" in tokenizer().decode(token_ids)
    assert token_ids[-1] == oracle().config.eos_token_id


def test_bundled_model_follows_the_last_turn_of_a_chat():
    messages = [
        {"role": "system", "content": "You tell stories."},
        {"role": "user", "content": "Tell me a story about a fox."},
        {"role": "assistant", "content": story(random.Random(0), "fox", "short")},
        {"role": "user", "content": "Write a story about a robot"},
    ]
    prompt = AutoTokenizer.from_pretrained(TINY).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    assert "robot" in tokenizer().decode(oracle_greedy(tokenizer().encode(prompt), 16))
