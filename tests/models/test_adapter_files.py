"""An adapter's own files win over its base's, and its towers are passed over."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from draftline_export.checkpoints.checkpoint import Checkpoint
from draftline_export.checkpoints.generation import read_generation
from draftline_export.checkpoints.merging import with_adapter
from draftline_export.checkpoints.sources import Source
from draftline_export.checkpoints.text import TextFiles
from draftline_export.lowerings.eager import EagerRun
from draftline_export.models.blueprint import Blueprint
from draftline_export.models.families import describe
from models.families import TOKENS, VISION, assert_close, gemma_with_vision, with_vision
from support.bundles import STORY
from support.tiny import END, VOCAB_SIZE, edit_json, make_tokenizer, write_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

SETTINGS = "tokenizer_config.json"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def adapter(checkpoint, tmp_path):
    (folder := tmp_path / "adapter").mkdir()
    settings = {"peft_type": "LORA", "r": 1, "base_model_name_or_path": str(checkpoint)}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    factors = {"lora_A": torch.ones(1, 64), "lora_B": torch.ones(64, 1)}
    save_file(
        {f"{module}.{name}.weight": factor for name, factor in factors.items()},
        folder / "adapter_model.safetensors",
    )
    return folder


def merged(adapter):
    return with_adapter(Source(str(adapter)))


def store_template(folder, place, text):
    if place == "chat_template.jinja":
        (folder / place).write_text(text)
    else:
        earlier = json.loads((folder / place).read_text()) if (folder / place).exists() else {}
        (folder / place).write_text(json.dumps(earlier | {"chat_template": text}))


PLACES = ["chat_template.jinja", SETTINGS, "chat_template.json"]


@pytest.mark.parametrize("in_base", PLACES)
@pytest.mark.parametrize("in_adapter", [*PLACES, None])
def test_an_adapters_template_wins_wherever_either_is(in_base, in_adapter, checkpoint, adapter):
    edit_json(checkpoint / SETTINGS, chat_template=None)
    store_template(checkpoint, in_base, "base")
    if in_adapter:
        store_template(adapter, in_adapter, "adapter")
    else:
        (adapter / SETTINGS).write_text("{}")
    text = TextFiles(merged(adapter))
    assert text.template.render(STORY) == ("adapter" if in_adapter else "base")
    assert text.write(adapter.parent).special_tokens["bos_token"] == "<s>"


def test_the_bases_template_for_tools_goes_with_its_default_one(checkpoint, adapter):
    (checkpoint / "chat_template.jinja").write_text("base")
    (checkpoint / "additional_chat_templates").mkdir()
    (checkpoint / "additional_chat_templates/tool_use.jinja").write_text("the base's tools")
    assert "the base's tools" in TextFiles(merged(adapter)).template.source
    (adapter / "chat_template.jinja").write_text("adapter")
    assert TextFiles(merged(adapter)).template.source == "adapter"


def test_a_whole_tokenizer_takes_nothing_from_the_base(checkpoint, adapter):
    (checkpoint / "added_tokens.json").write_text(json.dumps({"<old>": VOCAB_SIZE}))
    (checkpoint / "special_tokens_map.json").write_text('{"pad_token": "<unused>"}')
    make_tokenizer().save(str(adapter / "tokenizer.json"))
    shutil.copy(checkpoint / SETTINGS, adapter)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(adapter)
    assert TextFiles(merged(adapter)).tokenizer.get_vocab() == theirs.get_vocab()


def test_older_files_of_an_adapter_win_over_the_bases_settings(checkpoint, adapter):
    edit_json(checkpoint / SETTINGS, added_tokens_decoder={"2": {"content": "</s>"}})
    (adapter / "added_tokens.json").write_text(json.dumps({"<a>": VOCAB_SIZE, "<b>": 321}))
    (adapter / "special_tokens_map.json").write_text('{"eos_token": "<b>"}')
    text = TextFiles(merged(adapter))
    assert text.tokenizer.token_to_id("<a>") == VOCAB_SIZE
    assert text.end_tokens == [END, 321]


def test_an_adapters_generation_config_wins(checkpoint, adapter):
    edit_json(checkpoint / "generation_config.json", temperature=0.9, top_k=7)
    assert read_generation(merged(adapter), VOCAB_SIZE).top_k == 7
    (adapter / "generation_config.json").write_text('{"temperature": 0.2}')
    generation = read_generation(merged(adapter), VOCAB_SIZE)
    assert (generation.temperature, generation.top_k) == (0.2, None)


@pytest.mark.parametrize("family", ["gemma3", *VISION])
def test_a_towers_factors_are_passed_over_and_no_others(family, tmp_path, refusal):
    import peft  # slow to import

    settings = gemma_with_vision() if family == "gemma3" else with_vision(family)
    base = write_checkpoint(tmp_path / "base", **settings)
    folder, tokens = tmp_path / "tuned", TOKENS[:24]
    model = transformers.AutoModelForImageTextToText.from_pretrained(base)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear")).eval()
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.03 * torch.randn_like(parameter) * parameter.requires_grad)
        model.save_pretrained(folder)
        expected = model(input_ids=torch.tensor([tokens])).logits[0].numpy()
    factors = load_file(weights := folder / "adapter_model.safetensors")
    assert any(".vis" in name for name in factors)
    source = merged(folder)
    assert_close(EagerRun(Blueprint(describe(source), Checkpoint(source)), tokens).logits, expected)

    stray = "base_model.model.model.language_model.layers.9.mlp.up_proj.lora_A.weight"
    save_file(factors | {stray: torch.ones(2, 64)}, weights)
    assert "layers.9.mlp.up_proj.lora_A.weight', which matches nothing" in refusal(
        "--target", folder
    )
