"""Tokenizers for every family's markup, and replies taken apart without a model."""

import json
import re

from tokenizers import AddedToken, decoders, models, pre_tokenizers
from tokenizers import Tokenizer as Backend

from despina.protocol.settings import EngineSettings
from despina.text.chat import events
from despina.text.chat.formats import CALL_FORMATS, REASONING_FORMATS, all_markup
from despina.text.chat.parsing.parser import ReplyParser
from despina.text.tokenizer import Tokenizer

END = "<|the_end|>"
_FORMATS = [*(x for family in CALL_FORMATS.values() for x in family), *REASONING_FORMATS.values()]
# Qwen's <function= and <parameter= are plain text, and only the middle of DSML's tags is a token.
_TOKEN = re.compile(r"｜DSML｜|<(?!/?(?:｜DSML|function|parameter))[^<>\s]+>|\[/?[A-Z_]+\]")
MARKUP_TOKENS = sorted({x for text in all_markup(*_FORMATS) for x in _TOKEN.findall(text)})


def byte_backend(tokens=MARKUP_TOKENS):
    """A token for each byte, and special ones for the markup. The end token's id is 2."""
    pieces = ["<pad>", "<bos>", END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    made = Backend(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    made.add_special_tokens(pieces[:3])
    made.add_tokens([AddedToken(each, special="think" not in each) for each in tokens])
    return made


def write_byte_tokenizer(folder, template, tokens=MARKUP_TOKENS):
    made = byte_backend(tokens)
    made.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"eos_token": END}))
    return made


def byte_tokenizer(template, tokens=None, **settings):
    """By default it has the tokens that the template names."""
    from transformers import PreTrainedTokenizerFast

    named = [each for each in MARKUP_TOKENS if each in template]
    pretrained = PreTrainedTokenizerFast(
        tokenizer_object=byte_backend(named if tokens is None else tokens),
        bos_token="<bos>",
        eos_token=END,
        chat_template=template,
    )
    return Tokenizer(pretrained, [2], EngineSettings(**settings))


def parsed(form, pieces, is_cut=False):
    """The reasoning, the content, and each call's name and arguments."""
    parser, (*early, last) = ReplyParser(form), pieces
    found = [x for each in early for x in parser.add(each)] + parser.finish(last, is_cut=is_cut)
    streamed = []
    for event in found:
        if isinstance(event, events.CallStart):
            streamed.append((event.name, ""))
        elif isinstance(event, events.CallArguments):
            streamed[event.index] = streamed[-1][0], streamed[-1][1] + event.text
    calls = [(x.call.name, x.call.arguments) for x in found if isinstance(x, events.CallEnd)]
    assert calls == streamed
    kinds = events.Reasoning, events.Text
    return *("".join(x.text for x in found if isinstance(x, kind)) for kind in kinds), calls


def parsed_at_every_cut(form, text, is_cut=False):
    whole = parsed(form, [text], is_cut)
    assert parsed(form, [*text, ""], is_cut) == whole
    for at in range(len(text)):
        assert parsed(form, [text[:at], text[at:]], is_cut) == whole, at
    return whole


def function(name, strict=None, required=None, **properties):
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    schema["required"] = list(properties) if required is None else required
    details = {"name": name, "description": f"Does {name}.", "parameters": schema}
    return {"type": "function", "function": details | ({"strict": strict} if strict else {})}
