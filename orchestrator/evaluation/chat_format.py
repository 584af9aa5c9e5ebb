"""Describes the chats that a model was trained on, so that other programs prompt it and read it in the same way."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from orchestrator.data.chat.dialect import PROBE_ANSWER, PROBE_CALL, PROBE_FOLLOW_UP, PROBE_RESULT, PROBE_USER, Dialect
from orchestrator.data.chat.fallbacks import apply_fallbacks
from orchestrator.data.chat.template import TemplateRefused
from orchestrator.data.prepared.reader import PackedSequence
from orchestrator.data.rows.turns import Conversation, Turn
from orchestrator.data.tokenizing.tokenizer import ModelTokenizer
from orchestrator.evaluation.call_styles import TAGGED_JSON, CallStyle, style_of
from orchestrator.evaluation.fallback_template import fallback_prelude
from orchestrator.messages.errors import InputError

_THINK_TAGS = ("<think>", "</think>")
# llama.cpp sets these, so that prompts keep the reasoning of earlier answers.
_LLAMA_CPP_VARIABLES = {"preserve_thinking": True} | dict.fromkeys(
    ("clear_thinking", "truncate_history_thinking", "drop_thinking"), False
)
_CALL_OPENING_CHARS = 12


@dataclass(frozen=True)
class ChatFormat:
    """A model's chat template, and whether its run trained reasoning and tool calls."""

    tokenizer: ModelTokenizer
    trained_reasoning: bool = False
    trained_calls: bool = False

    @classmethod
    def of(cls, files: Mapping[str, bytes], sample: Iterable[PackedSequence] = ()) -> "ChatFormat | None":
        """Takes a tokenizer's files and some training sequences. Returns None if there is no template that works."""
        tokenizer = ModelTokenizer("the model", dict(files))
        with suppress(InputError):  # A run on plain text may have a chat template that does not work.
            chat = cls(tokenizer)
            if "default" in tokenizer.chat_templates and PROBE_USER.text in chat.prompt([PROBE_USER]):
                trained = (sequence.tokens[sequence.trained].tolist() for sequence in sample)
                answers = [tokenizer.backend.decode(tokens, skip_special_tokens=False) for tokens in trained]
                return cls(tokenizer, any(map(chat._has_reasoning, answers)), any(map(chat._has_call, answers)))
        return None

    def dialect(self, *, tools: bool = False) -> Dialect:
        return self.tokenizer.renderer(tools=tools).dialect

    def prompt(self, turns: Sequence[Turn], tools: Sequence[Any] = (), /, **settings: Any) -> str:
        """Returns the prompt that training renders for these turns, or "" if the template refuses them."""
        dialect = self.dialect(tools=bool(tools))
        fitted = apply_fallbacks(Conversation(list(turns), list(tools) or None), dialect, lambda remark: None)
        variables = {"tools": fitted.tools, **self.settings, **settings}
        try:
            return dialect.template.render(dialect.to_messages(fitted.turns), variables, prompt=True) + dialect.heading
        except TemplateRefused:
            return ""

    @cached_property
    def thought_marks(self) -> tuple[str, str]:
        return self.dialect().written_thought_marks or _THINK_TAGS

    @cached_property
    def answer_opening(self) -> str:
        """The marks that the model writes between its prompt and an answer that has no reasoning."""
        rendered = self.dialect().try_render(PROBE_USER, PROBE_ANSWER, settings=self.settings)
        before, prompt = rendered.partition(PROBE_ANSWER.text)[0], self.prompt([PROBE_USER])
        return before.removeprefix(prompt).strip() if before.startswith(prompt) else ""

    @cached_property
    def answer_closing(self) -> str:
        """The marks that the model writes between an answer and its stop token."""
        after = self.dialect().try_render(PROBE_USER, PROBE_ANSWER).partition(PROBE_ANSWER.text)[2]
        stops = [stop for stop in self.tokenizer.renderer(tools=False).stops if stop in after]
        return min((after.partition(stop)[0].strip() for stop in stops), key=len, default="")

    @cached_property
    def switch(self) -> str | None:
        """The name of the template's variable that turns reasoning on and off, if it has one."""
        return next(iter(self.dialect().reasoning_switches), None)

    @cached_property
    def may_reason(self) -> bool:
        """Whether the prompts that the model was trained on allow reasoning."""
        return self.trained_reasoning or not self.dialect().reasoning_settings

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The template's variables as they were in training. Servers have defaults of their own for them."""
        return {self.switch: self.may_reason} if self.switch else {}

    @cached_property
    def always_reasons(self) -> bool:
        """Whether every answer ends a thought, even an empty one, so that all text before that end is reasoning."""
        start, end = self.thought_marks
        prompt = self.prompt([PROBE_USER])
        answer = self.dialect().try_render(PROBE_USER, PROBE_ANSWER, settings=self.settings).removeprefix(prompt)
        return self.may_reason and (prompt.rstrip().endswith(start) or end in answer)

    @cached_property
    def call_style(self) -> CallStyle:
        """How the model writes a call. Where the template has no way, training has used `<tool_call>` tags."""
        dialect = self.dialect(tools=True)
        if not dialect.writes_calls:
            return TAGGED_JSON
        return style_of(dialect.try_render(PROBE_USER, PROBE_CALL).rpartition(PROBE_USER.text)[2])

    def templates(self, *, for_llama_cpp: bool = False) -> dict[str, str]:
        """Returns the Jinja templates by name. Each also renders what training had to put in another form for it."""
        pins = self._pins_for_llama_cpp() if for_llama_cpp else ""
        return {
            name: pins
            + fallback_prelude(self.dialect(tools=name == "tool_use"), with_reasoning=self.trained_reasoning)
            + source
            for name, source in self.tokenizer.chat_templates.items()
        }

    def _pins_for_llama_cpp(self) -> str:
        """Returns Jinja that undoes llama.cpp's defaults for a template's variables, where they are not training's."""
        pinned = {self.switch: False} if self.switch and not self.may_reason else {}
        history = [PROBE_USER, PROBE_ANSWER._replace(reasoning="Hmm."), PROBE_FOLLOW_UP]
        for name, value in _LLAMA_CPP_VARIABLES.items():
            if self.prompt(history, **{name: value}) != self.prompt(history):
                pinned[name] = not value
        statements = [f"{{%- set {name} = {str(value).lower()} -%}}" for name, value in pinned.items()]
        return "".join(statements) + "{%- set tools = tools or none -%}"

    @cached_property
    def response_template(self) -> dict[str, Any] | None:
        """The format of an answer, as transformers and vLLM read it from a tokenizer. Only `TAGGED_JSON` has one."""
        if self.call_style is not TAGGED_JSON:
            return None
        start, end = self.thought_marks
        # The parser reads the prompt from the end of this anchor, since the prompt may have opened the reasoning.
        anchor = self.prompt([PROBE_FOLLOW_UP]).rpartition(PROBE_FOLLOW_UP.text)[2].partition(start)[0]
        anchor = anchor[max((mark.start() for mark in self.tokenizer.markers.finditer(anchor.rstrip())), default=0) :]
        call = {"open_pattern": r"\s*<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
        stops = sorted(self.tokenizer.renderer(tools=True).stops | {self.answer_closing} - {""})
        fields = {
            "thinking": {"open": start, "close": end, "content": "text"},
            "tool_calls": call | {"transform": {"type": "function", "function": "{content}"}},
            "content": {"content": "text"} | ({"close": stops} if stops else {}),
        }
        return {"defaults": {"role": "assistant"}, "start_anchor": anchor, "fields": fields} if anchor else None

    @cached_property
    def _call_opening(self) -> str:
        """The last characters that the model writes before the name of a tool."""
        rendered = self.prompt([PROBE_USER, PROBE_CALL, PROBE_RESULT], []).partition(PROBE_USER.text)[2]
        before, name, _ = rendered.partition(PROBE_CALL.calls[0].name)
        return before[-_CALL_OPENING_CHARS:].rpartition("\n\n")[2] if name else ""

    def _has_call(self, answers: str) -> bool:
        return bool(self._call_opening) and self._call_opening in answers

    def _has_reasoning(self, answers: str) -> bool:
        """Returns whether any of these answers, which follow each other, has a thought that is not empty."""
        start, end = self.thought_marks
        *before_ends, _ = answers.split(end)
        # An answer's thought begins after its mark, or after the stop token of the answer before.
        openers = (start, *self.tokenizer.renderer(tools=False).stops)
        return any(min((text.rpartition(opener)[2] for opener in openers), key=len).strip() for text in before_ends)
