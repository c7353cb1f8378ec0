"""Finding a model and reading its weights. Whatever is wrong is named, never guessed around."""

import math
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from ..stepllm import TINY, load_model
from ..stepllm.loading.checkpoint import read_weights
from ..stepllm.model.model_config import read_config
from .helpers import assert_greedy, exactly, make_llm, oracle, tokenizer
from .models import (
    TABLE,
    assert_refused,
    assert_same_model,
    copy_of_tiny,
    edit_json,
    load_reference,
    rewrite_weights,
    save_random,
)


@pytest.fixture
def folder(tmp_path):
    return copy_of_tiny(tmp_path)


@pytest.fixture
def empty_hub_cache(tmp_path, monkeypatch):
    """A hub cache of the test's own, with the network switched off."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_shards_are_read_by_the_index_and_strays_are_ignored(tmp_path, dtype):
    reference = save_random(tmp_path, "llama", max_shard_size="110KB", dtype=dtype)
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2
    wrong = {name: torch.zeros_like(w) for shard in shards for name, w in load_file(shard).items()}
    save_file(wrong, tmp_path / "zz_consolidated.safetensors")
    for shard in shards:  # Even a listed shard may hold tensors that the index puts elsewhere.
        save_file(wrong | {name: w.clone() for name, w in load_file(shard).items()}, shard)
    assert read_weights(tmp_path).keys() == wrong.keys()
    assert_same_model(tmp_path, reference)
    shards[1].unlink()
    assert_refused(tmp_path, f"{shards[1].name} is missing")


@pytest.mark.parametrize(
    "change",
    [
        lambda weights: weights.update({"lm_head.weight": weights[TABLE].clone()}),
        lambda weights: weights.update({"lm_head.weight": weights.pop(TABLE)}),
    ],
    ids=["both names", "only the head"],
)
def test_tied_table_loads_under_either_name_and_is_held_once(folder, change):
    rewrite_weights(folder, change)
    assert_same_model(folder, oracle())
    model = load_model(folder)
    assert model.lm_head.weight.data_ptr() == model.embed_tokens.weight.data_ptr()


def test_untied_model_without_a_head_is_refused(folder):
    edit_json(folder / "config.json", tie_word_embeddings=False)
    assert_refused(folder, "no tensor for lm_head.weight")


def test_missing_or_misshapen_tensor_is_named(folder):
    name = "model.layers.1.mlp.up_proj.weight"
    rewrite_weights(folder, lambda weights: weights.pop(name))
    assert_refused(folder, "no tensor for layers.1.mlp.up_proj.weight")
    rewrite_weights(folder, lambda weights: weights.update({name: torch.zeros(3, 5)}))
    assert_refused(folder, r"layers.1.mlp.up_proj.weight.*\[3, 5\]")


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
def test_truncated_file_or_git_lfs_pointer_is_named(folder, name):
    (folder / name).write_bytes((TINY / name).read_bytes()[:-100])
    assert_refused(folder, f"{name} is (truncated|damaged|not valid JSON)")
    (folder / name).write_bytes(b"version https://git-lfs.github.com/spec/v1\nsize 1\n")
    assert_refused(folder, f"{name} is a Git LFS pointer")


def test_pickled_weights_are_never_loaded(folder):
    torch.save(load_file(TINY / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_refused(folder, "Only safetensors.*pickle")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"rope_scaling": {"type": "longrope", "factor": 4.0}}, "longrope"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}, "dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized"),
        ({"hidden_act": "relu"}, "relu"),
    ],
)
def test_setting_that_is_not_implemented_is_refused_by_name(folder, settings, cause):
    edit_json(folder / "config.json", **settings)
    with pytest.raises(ValueError, match=cause):
        load_model(folder)


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"rope_theta": None}, "rope_theta"),
        ({"rope_theta": math.nan}, "rope_theta"),
        ({"rms_norm_eps": "1e-5"}, "rms_norm_eps"),
        ({"eos_token_id": "767"}, "eos_token_id"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
    ],
)
def test_value_that_makes_no_sense_is_refused_by_its_key(folder, changes, key):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=f": {key}"):
        read_config(folder)


def test_whole_floats_are_integers_and_the_context_has_a_default(tmp_path):
    shutil.copy(TINY / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", drop=["max_position_embeddings"], eos_token_id=767.0)
    config = read_config(tmp_path)
    assert (config.eos_token_ids, config.max_positions) == ({767}, 2048)


def test_home_folder_is_expanded_and_a_typo_is_named(folder, monkeypatch):
    for variable in "HOME", "USERPROFILE":
        monkeypatch.setenv(variable, str(folder.parent))
    assert_same_model("~/model", oracle())
    assert_refused("~/modle", "modle.*does not exist")


def test_model_in_the_hub_cache_loads_offline(empty_hub_cache):
    repository, commit = empty_hub_cache / "models--someone--stories", "0" * 40
    shutil.copytree(TINY, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit, encoding="utf-8")
    assert_same_model("someone/stories", oracle())


def test_a_revision_picks_its_own_commit(empty_hub_cache):
    repository = empty_hub_cache / "models--someone--stories"
    (repository / "refs").mkdir(parents=True)
    for branch, commit, positions in ("main", "0" * 40, 100), ("v2", "2" * 40, 200):
        snapshot = shutil.copytree(TINY, repository / "snapshots" / commit)
        edit_json(snapshot / "config.json", max_position_embeddings=positions)
        (repository / "refs" / branch).write_text(commit, encoding="utf-8")
    for revision, positions in (None, 100), ("v2", 200), ("2" * 40, 200):
        assert make_llm("someone/stories", revision=revision).engine.max_model_len == positions
    with pytest.raises(ValueError, match="revision 'v3'.*could not be downloaded"):
        make_llm("someone/stories", revision="v3")


def test_model_that_is_not_cached_says_so_offline(empty_hub_cache):
    assert_refused("someone/stories", "'someone/stories'.*could not be downloaded.*network")


def test_one_file_wins_over_an_index_with_or_without_its_shards(tmp_path):
    save_random(tmp_path, "llama", max_shard_size="110KB")
    newer = {name: weight * 1.5 for name, weight in read_weights(tmp_path).items()}
    save_file(newer, tmp_path / "model.safetensors", metadata={"format": "pt"})
    reference = load_reference(tmp_path)
    assert_same_model(tmp_path, reference)
    for shard in tmp_path.glob("model-*"):
        shard.unlink()
    assert_same_model(tmp_path, reference)


def test_layers_that_the_config_leaves_out_are_refused(folder):
    edit_json(folder / "config.json", num_hidden_layers=3)
    assert_refused(folder, r"layers\.3\..*num_hidden_layers \(3\)")


@pytest.mark.parametrize(
    "name", ["layers.0.self_attn.q_proj.bias", "layers.1.mlp.gate", "peft.up_proj.lora_A.weight"]
)
def test_tensor_that_would_have_changed_the_answer_is_refused(folder, name):
    rewrite_weights(folder, lambda weights: weights.update({f"model.{name}": torch.ones(128)}))
    assert_refused(folder, f"has {name}, which")


def test_tensors_that_cannot_change_the_answer_are_left_out(folder):
    extras = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16),
        "model.layers.0.self_attn.o_proj.bias": torch.zeros(128),
        "v_head.summary.weight": torch.ones(1, 128),
    }
    rewrite_weights(folder, lambda weights: weights.update(extras))
    assert_same_model(folder, oracle())


def test_config_that_names_another_file_of_weights_is_refused(folder):
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")
    assert_refused(folder, "transformers_weights")


def test_adapter_is_refused(folder):
    (folder / "adapter_config.json").write_text("{}", encoding="utf-8")
    assert_refused(folder, "PEFT adapter")
    with pytest.raises(ValueError, match="PEFT adapter"):
        load_model(folder)


def test_ids_that_the_tokenizer_does_not_know_do_no_harm(folder):
    reference = save_random(folder, "llama", vocab_size=8000)
    (result,) = make_llm(folder).generate([[7999]], exactly(12), use_tqdm=False)
    (output,) = result.outputs
    known = [token_id for token_id in output.token_ids if token_id < tokenizer().vocab_size]
    assert len(known) < 12
    assert output.text == tokenizer().decode(known)
    assert_greedy(result, reference)


def test_model_is_downloaded_if_the_cache_lacks_a_shard_and_then_never_again(tmp_path, monkeypatch):
    hub, cache, asked = tmp_path / "hub", tmp_path / "cache", []
    reference = save_random(hub, "llama", max_shard_size="110KB")
    shutil.copy(TINY / "tokenizer.json", hub)
    (hub / "consolidated.safetensors").write_bytes(b"another copy")
    shutil.copytree(hub, cache, ignore=shutil.ignore_patterns("model-00002*", "consolidated*"))

    def snapshot_download(name, allow_patterns, revision, local_files_only):
        if not local_files_only:
            asked.extend(allow_patterns)
            for file in filter(lambda file: (hub / file).exists(), allow_patterns):
                shutil.copy(hub / file, cache)
        return cache

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert_same_model("someone/stories", reference)
    assert asked and not (cache / "consolidated.safetensors").exists()
    asked.clear()
    assert_same_model("someone/stories", reference)
    assert not asked
