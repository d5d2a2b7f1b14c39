"""Renders chat messages with a checkpoint's Jinja template, or else its family's, in a sandbox."""

import json
from datetime import datetime
from importlib import resources
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvrelay_core.checkpoint import Checkpoint
from kvrelay_core.errors import InvalidRequestError, SetupError
from kvrelay_core.families import FAMILIES


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._model = checkpoint.name
        files = checkpoint.template_files
        config = files.read_json("tokenizer_config.json")
        self.special_tokens: dict[str, str] = {}
        for each in (checkpoint.tokenizer_files, files):
            for name in ("special_tokens_map.json", "tokenizer_config.json"):
                self.special_tokens |= _special_tokens(each.read_json(name))
        self._defaults: dict[str, Any] = {"tools": None, "documents": None, "add_generation_prompt": True}
        name = "chat_template.jinja"
        try:
            if (data := files.read(name)) is not None:
                source: str | None = data.decode("utf-8-sig")
            else:  # a multimodal checkpoint may keep it only with its processor, in chat_template.json
                name = "tokenizer_config.json" if config.get("chat_template") else "chat_template.json"
                source = _default(files.read_json(name).get("chat_template"))
            if not source and (built_in := FAMILIES[checkpoint.architecture].chat_template):
                source = (resources.files("router_service.chat") / "templates" / built_in).read_text("utf-8")
                self._defaults["model_config"] = checkpoint.config
            self.source, environment = source or "", _environment()
            tree = environment.parse(self.source)
            self.variables = jinja2.meta.find_undeclared_variables(tree)
            self.roles = _compared_with("role", tree)  # those that it knows by name
            self.efforts = _compared_with("reasoning_effort", tree)
            self._template = environment.from_string(source) if source else None
        except (ValueError, RecursionError, jinja2.TemplateError) as error:
            raise SetupError(f"cannot read the chat template in {files.locate(name)}: {error}") from None

    @property
    def exists(self) -> bool:
        return self._template is not None

    def render(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        if self._template is None:
            raise InvalidRequestError(f"messages need a chat template, and {self._model} has none; send text")
        try:
            return self._template.render(
                self.special_tokens | self._defaults | variables | {"messages": messages}
            )
        except Exception as error:  # a template is a program, and can fail in any way
            if str(error).startswith("reasoning_effort "):  # then that is the field at fault
                raise InvalidRequestError(str(error)) from None
            raise InvalidRequestError(f"messages were refused by the chat template: {error}") from None


def _compared_with(name: str, tree: jinja2.nodes.Template) -> set[str]:
    """The strings with which a template compares a variable or a field of that name."""
    found = set()
    for comparison in tree.find_all(jinja2.nodes.Compare):
        keys = [item.arg for item in comparison.find_all(jinja2.nodes.Getitem)]
        names = [key.value for key in keys if isinstance(key, jinja2.nodes.Const)]
        names += (node.name for node in comparison.find_all(jinja2.nodes.Name))
        names += (node.attr for node in comparison.find_all(jinja2.nodes.Getattr))
        if name in names:
            values = (node.value for node in comparison.find_all(jinja2.nodes.Const))
            found |= {value for value in values if isinstance(value, str) and value and value not in names}
    return found


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    tokens = {
        key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()
    }
    return {key: token for key, token in tokens.items() if key.endswith("_token") and isinstance(token, str)}


def _default(templates: object) -> str | None:
    """A JSON file has one template, or a list of named ones."""
    if isinstance(templates, list):
        named = (entry for entry in templates if isinstance(entry, dict))
        templates = next((entry.get("template") for entry in named if entry.get("name") == "default"), None)
    if templates is not None and not isinstance(templates, str):
        raise ValueError(f"chat_template must be text, not {templates!r}")
    return templates


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's words for training. Here it just renders its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _environment() -> jinja2.Environment:
    """With the settings and helpers that template authors count on."""

    def refuse(reason: str) -> NoReturn:
        raise jinja2.TemplateError(reason)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    # Jinja's own tojson escapes HTML.
    environment.filters["tojson"] = lambda value, **style: json.dumps(
        value, **{"ensure_ascii": False, **style}
    )
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment
