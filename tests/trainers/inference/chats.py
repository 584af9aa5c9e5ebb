"""Provides chats on which a program's prompts are compared with training's, for each real template."""

from orchestrator.data.rows.turns import Call, Turn
from orchestrator.evaluation.chat_format import ChatFormat
from tests.data.real_templates import NAMES, RealTemplate

TEMPLATES = [name for name in NAMES if "training" not in name]
_PROPERTIES = {"a": {"type": "string", "description": 'Say "<hi>", & more: {x}\\'}, "b": {"type": "integer"}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Déjà vu.", "parameters": parameters}}
    for name, parameters in (
        ("first", {"type": "object", "properties": _PROPERTIES, "required": ["a"]}),
        ("second", {"type": "object", "properties": {"c": {"type": "boolean"}}}),
    )
]
SYSTEM, USER, AGAIN = Turn("system", "Be {{ brief }}."), Turn("user", 'Is 1 < "2"?\nSay it.'), Turn("user", "東京?")
ANSWER = Turn("assistant", "Yes.")
CALLS = Call("first", {"a": 'x, "y": <z>', "b": 2}, "call00001"), Call("second", {"c": True}, "call00002")
RESULTS = Turn("tool", 'It said "ok".', call_id="call00001"), Turn("tool", "7", call_id="call00002")
CALLING = Turn("assistant", calls=CALLS[:1])
PLAIN_CHATS = [[USER], [SYSTEM, USER], [USER, ANSWER, AGAIN], [SYSTEM, USER, ANSWER, AGAIN, ANSWER, USER]]
TOOL_CHATS = [
    [USER],
    [SYSTEM, USER, CALLING, RESULTS[0]],
    [USER, CALLING._replace(text="Let me see."), RESULTS[0], ANSWER, AGAIN],
    [USER, Turn("assistant", calls=CALLS), *RESULTS],
]


def chat_format(name, *, trained_reasoning=False):
    return ChatFormat(RealTemplate(name).tokenizer, trained_reasoning)
