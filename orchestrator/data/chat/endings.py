"""Where an answer ends in a template's text, and with which token the model hands the turn back."""

import re
from typing import NamedTuple

from orchestrator.data.chat.dialect import AGAIN, ANSWER, ASK, CALL, RESULT, TWO_CALLS, Dialect, shared_start


class TurnEnding(NamedTuple):
    stop: str = ""  # The token; empty if there is none.
    rest: str = ""  # What the template writes after it, and the model does not.
    missing: str = ""  # What the model must write, and the template may not.

    def split(self, written: str) -> tuple[str, str]:
        """A last turn's text as the model's part and the template's."""
        answer = written.removesuffix(self.rest)
        if self.missing and not answer.endswith(self.missing):
            return answer + self.missing, ""
        return answer, written[len(answer) :]


def answer_ending(dialect: Dialect, tokens: re.Pattern[str]) -> TurnEnding:
    before, _, last = dialect.tried(ASK, ANSWER).partition(ANSWER.text)
    earlier = dialect.tried(ASK, ANSWER, AGAIN, prompt=True).partition(ANSWER.text)[2].partition(AGAIN.text)[0]
    found = list(tokens.finditer(last))
    if not found:
        return _by_next_role(last, earlier, tokens)
    # Some close an answer with several tokens. One that only the last turn has, or that opens a turn, is no part.
    shared, openers = shared_start(last, earlier), tokens.findall(before.partition(ASK.text)[2])[1:]
    stop, eos = found[0], dialect.template.special_tokens.get("eos_token")
    for token in found[1:]:
        if token.end() > shared or stop[0] == eos or (token[0] in openers and token[0] != eos):
            break
        stop = token
    return TurnEnding(stop[0], last[stop.end() :])


def call_ending(dialect: Dialect, tokens: re.Pattern[str], of_answers: TurnEnding) -> TurnEnding:
    value = CALL.calls[0].arguments["key"]
    last, after_two = (dialect.tried(ASK, turn).partition(value)[2] for turn in (CALL, TWO_CALLS))
    if of_answers.missing:
        earlier = dialect.tried(ASK, CALL, RESULT, prompt=True).partition(value)[2].partition(RESULT.text)[0]
        return _by_next_role(last, earlier, tokens)
    if of_answers.stop not in last and after_two.startswith(last) and after_two.endswith(of_answers.stop):
        return TurnEnding(of_answers.stop, missing=after_two[len(last) :])  # It closes only a second call.
    found = list(tokens.finditer(last.removesuffix(of_answers.rest)))
    if not found or (of_answers.stop and last.endswith(of_answers.stop + of_answers.rest)):
        return of_answers
    return TurnEnding(found[-1][0], last[found[-1].end() :])


def _by_next_role(last: str, earlier: str, tokens: re.Pattern[str]) -> TurnEnding:
    """Where nothing closes a turn, the model stops by opening the next one."""
    following = tokens.search(earlier, len(last)) if earlier.startswith(last) else None
    if following and not earlier[len(last) : following.start()].strip():
        return TurnEnding(following[0], missing=earlier[len(last) : following.end()])
    return TurnEnding()
