"""The checkpoint's tokenizer and chat template."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from moe_fuse.errors import MoeFuseError
from moe_fuse.generating.settings import read_json

Message = Mapping[str, str]  # a `role` and its `content`

_LEAD = 8  # the prompt's last tokens decide whether the answer starts with a space


class Text:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise MoeFuseError(f"{folder} has no {path.name}; export a checkpoint that has a tokenizer")
        try:
            self._tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # the library raises Exception itself
            raise MoeFuseError(f"cannot read {path}: {error}; export the checkpoint again") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        config = read_json(folder / "tokenizer_config.json")
        tokens = {name: v.get("content") if isinstance(v, dict) else v for name, v in config.items()}
        self._special = {name: v for name, v in tokens.items() if name.endswith("_token") and isinstance(v, str)}
        template = folder / "chat_template.jinja"
        self._template = template.read_text("utf-8-sig") if template.is_file() else config.get("chat_template")

    @property
    def has_template(self) -> bool:
        return isinstance(self._template, str)

    @property
    def end_token(self) -> int | None:
        """It ends a turn of a chat, also where the checkpoint's settings do not list it."""
        token: int | None = self._tokenizer.token_to_id(self._special.get("eos_token", ""))
        return token

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
        except TypeError as error:  # bytes that the shell could not decode arrive as surrogates
            raise MoeFuseError("the prompt is not valid text; give it in UTF-8") from error

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Up to the start of the assistant's answer."""
        if not isinstance(self._template, str):
            raise MoeFuseError("this checkpoint has no chat template; give it plain text")
        try:
            template = _environment().from_string(self._template)
            chat = [dict(message) for message in messages]
            text = template.render(
                messages=chat, add_generation_prompt=True, tools=None, documents=None, **self._special
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise MoeFuseError(f"the chat template fails: {error}; use --raw to do without it") from error
        return self.encode(text, add_special_tokens=False)

    def stream(self, before: Sequence[int]) -> Callable[[int], str]:
        """Gives each token's text. A character that spans several tokens comes with the last."""
        stream = DecodeStream(list(before[-_LEAD:]), skip_special_tokens=True)
        return lambda token: stream.step(self._tokenizer, token) or ""


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _environment() -> jinja2.Environment:
    """The dialect in which chat templates are written. A template comes with a download, hence the sandbox."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    extensions = [_Generation, jinja2.ext.loopcontrols]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = to_json
    environment.globals |= {"raise_exception": refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return environment
