"""Prompt ids, streamed text, templates and end tokens, against transformers."""

from functools import cache

import pytest
import tokenizers
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

import draftline
from draftline.bundle.folder import open_bundle
from draftline.errors import PromptError
from draftline.text.detokenizer import Detokenizer
from draftline.text.tokenizer import Tokenizer
from models.families import write_family
from support.bundles import STORY, export
from support.tiny import END, TEMPLATE, VOCAB_SIZE, edit_json, make_tokenizer, write_checkpoint

SPACE = "▁"
MERGES = [(SPACE, "t"), ("h", "e"), (SPACE + "t", "he"), (SPACE, SPACE), (SPACE, "a"), ("s", "e")]
PIECES = [" ", "  ", "\n", "the", " the", "a", "sea", ".", "é", "日本語", "🙂", "👩‍🚀", "\ufffd"]
TEXTS = st.lists(st.sampled_from([*PIECES, "<s>", "</s>", "<tool>"]), max_size=12).map("".join)
MESSAGES = [
    {"role": "system", "content": " Be <brief> & précis."},
    {"role": "user", "content": "the sea 🙂\n"},
]


def sentencepiece(style):
    """As converted from SentencePiece models: spaces are a mark, and rare characters are bytes."""
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    names += [*f"{SPACE}thesa.", *map("".join, MERGES)]
    vocabulary = {name: index for index, name in enumerate(names)}
    model = models.BPE(vocabulary, MERGES, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.add_special_tokens([AddedToken(name, normalized=False) for name in names[:3]])
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    mark = normalizers.Replace(" ", SPACE)
    if style == "prepend":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), mark])
    elif style == "metaspace":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "first", split=False)
    else:
        tokenizer.normalizer = mark
    strip = [] if style == "bare" else [decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps + strip)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


LLAMA = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
TOOL = {"content": "<tool>", "special": False, "normalized": False, "rstrip": True}
KINDS = {
    "byte-level": ("llama3", None, {"tokenizer_class": "PreTrainedTokenizerFast"}),
    "prefixed": ("llama3", None, {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
    "llama2": ("llama2", "prepend", LLAMA | {"legacy": False}),
    "llama2-legacy": ("llama2", "prepend", LLAMA | {"legacy": True}),
    "llama2-no-prefix": ("llama2", "prepend", LLAMA | {"add_prefix_space": False}),
    "llama2-tuned": ("llama2", "prepend", LLAMA | {"added_tokens_decoder": {"272": TOOL}}),
    "mistral": ("mistral", "metaspace", LLAMA | {"extra_special_tokens": ["<tool>"]}),
    "phi3": ("phi3", "prepend", LLAMA | {"legacy": False}),
    "gemma3": ("gemma3", "bare", {"tokenizer_class": "GemmaTokenizer"}),
}


@pytest.fixture(scope="module")
def tokenizer_pair(tmp_path_factory):
    @cache
    def pair(kind, parse_special=False):
        family, style, stated = KINDS[kind]
        folder = write_family(tmp_path_factory.mktemp(kind), family)
        (sentencepiece(style) if style else make_tokenizer()).save(str(folder / "tokenizer.json"))
        edit_json(folder / "tokenizer_config.json", **stated)
        return both_tokenizers(folder, tmp_path_factory.mktemp("bundle"), parse_special)

    return pair


def both_tokenizers(source, output, parse_special=False):
    ours = Tokenizer(open_bundle(export(output, source)), parse_special=parse_special)
    return ours, transformers.AutoTokenizer.from_pretrained(source)


def chat_ids(theirs, messages, **variables):
    return theirs.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False, **variables
    )


def streamed(tokenizer, ids, context=()):
    detokenizer = Detokenizer(tokenizer.decode, context)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=40)
@given(text=TEXTS)
@example(text=" the</s> the<s>the<tool>  a")
@example(text="a日本語日本語🙂🙂 the \ufffd a")
def test_prompt_ids_and_streamed_text_equal_transformers(kind, text, tokenizer_pair):
    ours, theirs = tokenizer_pair(kind)
    ids = ours.encode(text, add_special_tokens=True)
    assert ids == theirs(text).input_ids
    messages = [{"role": "user", "content": text}]
    expected = chat_ids(theirs, messages)
    assert tokenizer_pair(kind, True)[0].encode_chat(messages) == expected
    if ours.special_ids.isdisjoint(ours.encode(text, add_special_tokens=False)):
        assert ours.encode_chat(messages) == expected
    else:
        plain = chat_ids(theirs, [{"role": "user", "content": "a"}])
        marks = [
            [t for t in chat if t in ours.special_ids]
            for chat in (ours.encode_chat(messages), plain)
        ]
        assert marks[0] == marks[1]

    def decode(tokens):
        return theirs.decode(tokens, skip_special_tokens=True)

    whole = decode(ids)
    assert "".join(streamed(ours, ids)) == whole
    for cut in range(1, len(ids)):  # as the answer to a raw prompt
        if whole.startswith(prompt := decode(ids[:cut])) and decode(ids[cut:]) in whole:
            assert prompt + "".join(streamed(ours, ids[cut:], ids[:cut])) == whole


@given(ids=st.lists(st.integers(0, VOCAB_SIZE + 5), max_size=30))
def test_any_byte_level_ids_stream_as_they_decode(ids, tokenizer_pair):
    ours, theirs = tokenizer_pair("byte-level")
    assert "".join(streamed(ours, ids)) == theirs.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("kind", ["byte-level", "gemma3"])
@pytest.mark.parametrize("run", ["lead bytes", "stray bytes", "special tokens", "whole and stray"])
def test_a_run_with_no_text_of_its_own_is_decoded_in_linear_work(kind, run, tokenizer_pair):
    ours, sizes = tokenizer_pair(kind)[0], []
    lead, stray = ours.encode("é", add_special_tokens=False)
    word = ours.encode("the sea", add_special_tokens=False)
    runs = {"lead bytes": [lead], "stray bytes": [stray], "special tokens": [1]}
    ids = [*word, *runs.get(run, [stray, *word, lead]) * 1000, *word]
    detokenizer = Detokenizer(lambda window: sizes.append(len(window)) or ours.decode(window))
    assert "".join(map(detokenizer.push, ids)) + detokenizer.flush() == ours.decode(ids)
    assert max(sizes) < 100


@pytest.mark.parametrize("kind", ["byte-level", "gemma3"])
def test_a_character_is_sent_as_soon_as_it_is_whole(kind, tokenizer_pair):
    ours, _ = tokenizer_pair(kind)
    ids = ours.encode("é🙂", add_special_tokens=False)
    assert streamed(ours, ids) == ["", "é", "", "", "", "🙂", ""]
    assert streamed(ours, ids[3:], context=ids[:3]) == ["", "", "🙂", ""]
    assert "".join(streamed(ours, ids[:3])) == "é\ufffd"


TEMPLATES = {
    "bos": "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}",
    "tojson": "{{ messages | tojson }}{{ messages[0] | tojson(indent=2, sort_keys=true) }}",
    "date": "{{ strftime_now('%Y') }}",
    "blocks": "{% for m in messages %}\n  {% if loop.last %}{% break %}{% endif %}\n"
    "  {% generation %}{{ m.content | trim }}{% endgeneration %}\n{% endfor %}\n{{ tools }}\n",
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_templates_give_transformers_ids(name, checkpoint, tmp_path):
    sentencepiece("metaspace").save(str(checkpoint / "tokenizer.json"))
    edit_json(checkpoint / "tokenizer_config.json", chat_template=TEMPLATES[name], **LLAMA)
    ours, theirs = both_tokenizers(checkpoint, tmp_path / "bundle")
    assert ours.encode_prompt(MESSAGES) == chat_ids(theirs, MESSAGES)
    assert ours.encode_prompt(MESSAGES).count(1) == (name == "bos")


@pytest.mark.parametrize("place", ["file", "list"])
def test_a_template_in_its_own_file_or_among_several(place, checkpoint, tmp_path):
    wanted = "wanted\n{{ messages[1].content }}"
    if place == "file":
        (checkpoint / "chat_template.jinja").write_bytes(wanted.replace("\n", "\r\n").encode())
    else:
        several = [{"name": "rag", "template": TEMPLATE}, {"name": "default", "template": wanted}]
        edit_json(checkpoint / "tokenizer_config.json", chat_template=several)
    ours, theirs = both_tokenizers(checkpoint, tmp_path / "bundle")
    assert ours.encode_prompt(MESSAGES) == chat_ids(theirs, MESSAGES)
    assert ours.decode(ours.encode_prompt(MESSAGES)) == "wanted\nthe sea 🙂\n"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        (None, "no chat template"),
    ],
)
def test_chat_fails_clearly_and_raw_prompts_still_work(template, message, checkpoint, tmp_path):
    edit_json(checkpoint / "tokenizer_config.json", chat_template=template)
    with draftline.load(export(tmp_path / "bundle", checkpoint), threads=1) as pipeline:
        with pytest.raises(PromptError, match=message):
            pipeline.generate(list(STORY))
        assert len(pipeline.generate("the sea", max_tokens=4).token_ids) == 4


def test_it_stops_on_the_end_tokens_of_every_file(checkpoint, tiny_bundle, tmp_path):
    def answers(bundle):
        with draftline.load(bundle, threads=1) as pipeline:
            return [pipeline.generate([token], max_tokens=2) for token in range(10, 30)]

    firsts = [result.token_ids[0] for result in answers(tiny_bundle("int8"))]
    ends = list(dict.fromkeys(firsts))[:4]
    edit_json(checkpoint / "config.json", eos_token_id=ends[0])
    edit_json(checkpoint / "generation_config.json", eos_token_id=ends[1:3])
    named = {"content": make_tokenizer().id_to_token(ends[3])}
    edit_json(checkpoint / "tokenizer_config.json", eos_token=named)
    bundle = export(tmp_path / "bundle", checkpoint)
    assert open_bundle(bundle).manifest.text.end_tokens == sorted(ends) and END not in ends
    for first, result in zip(firsts, answers(bundle), strict=True):
        assert (result.token_ids == [first]) == (first in ends)
        if first in ends:
            assert (result.finish_reason, result.text) == ("stop", "")


def test_a_tokenizers_own_truncation_and_padding_are_off(checkpoint, tmp_path):
    tokenizer = make_tokenizer()
    expected = tokenizer.encode("🙂" * 5).ids
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=64)
    tokenizer.save(str(checkpoint / "tokenizer.json"))
    ours = Tokenizer(open_bundle(export(tmp_path / "bundle", checkpoint)))
    assert ours.encode_prompt("🙂" * 5) == expected


def test_a_token_that_is_only_in_added_tokens_json(tmp_path):
    source = write_checkpoint(tmp_path / "source", vocab_size=VOCAB_SIZE + 1)
    (source / "added_tokens.json").write_text(f'{{"<sku>": {VOCAB_SIZE}}}')
    ours, theirs = both_tokenizers(source, tmp_path / "bundle")
    ids = ours.encode_prompt("a <sku>7")
    assert ids == theirs("a <sku>7").input_ids and VOCAB_SIZE in ids


def test_generation_settings_that_are_not_applied_are_named(checkpoint, tmp_path, caplog):
    edit_json(checkpoint / "generation_config.json", no_repeat_ngram_size=2, num_beams=1)
    edit_json(checkpoint / "tokenizer_config.json", split_special_tokens=True)
    export(tmp_path / "bundle", checkpoint)
    assert "no_repeat_ngram_size," in caplog.text and "split_special_tokens," in caplog.text
    assert "num_beams" not in caplog.text


def test_a_tool_use_template_is_kept_for_tools(checkpoint, tmp_path):
    for_tools = "{{ tools[0].function.name }}<tool_call>{{ messages[0].content }}\n"
    named = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": for_tools}]
    edit_json(checkpoint / "tokenizer_config.json", chat_template=named)
    theirs = transformers.AutoTokenizer.from_pretrained(checkpoint)
    with draftline.load(export(tmp_path / "bundle", checkpoint), threads=1) as pipeline:
        for tools in (None, [{"type": "function", "function": {"name": "clock"}}]):
            assert pipeline.tokenize(STORY, tools=tools) == chat_ids(theirs, STORY, tools=tools)
