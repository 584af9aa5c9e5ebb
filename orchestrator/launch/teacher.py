"""Checks on this computer that a teacher can be read, and that its tokens mean what its student's do."""

from orchestrator.data.tokenizing.tokenizer import ModelTokenizer, load_tokenizer
from orchestrator.messages.errors import InputError
from orchestrator.models.config import read_config
from orchestrator.models.context import context_of
from orchestrator.models.files import check_weights
from orchestrator.models.support import check_trainable
from orchestrator.recipe.schema import Recipe


def check_teacher(recipe: Recipe, *, with_weights: bool) -> None:
    """Raises InputError if the recipe's teacher could not score its student's answers."""
    teacher = recipe.teacher
    assert teacher and teacher.model
    check_trainable(teacher, read_config(teacher.model, teacher.revision))
    if with_weights and not teacher.start.weights:
        check_weights(teacher)
    if difference := _difference(load_tokenizer(recipe), load_tokenizer(teacher)):
        raise InputError(
            f"distill.teacher: {teacher.model} does not share the tokenizer of {recipe.model}: {difference}. Take a "
            "teacher of the same family. Or have this one write answers with `orch generate`, and train on those."
        )


def check_teacher_context(recipe: Recipe, longest_prompt: int) -> None:
    """Raises InputError if a prompt and its answer could be longer than the teacher's context."""
    if not (teacher := recipe.teacher):
        return
    context = context_of(read_config(str(teacher.model), teacher.revision), teacher)
    if context and (length := longest_prompt + recipe.new_tokens) > context:
        raise InputError(
            f"A prompt and its answer may have {length:,} tokens, but the teacher has a context of {context:,}. "
            "Lower distill.max_new_tokens or data.seq_len."
        )


def _difference(student: ModelTokenizer, teacher: ModelTokenizer) -> str:
    """Describes the first token that the teacher would misread, or returns "".

    Releases of one family rename their spare special tokens, so those count only if the student's prompts may use them.
    """
    used = "".join([*student.chat_templates.values(), *student.added, *map(str, student.special_tokens.values())])
    added = student.backend.get_added_tokens_decoder()
    for text, token in sorted(student.backend.get_vocab().items(), key=lambda entry: entry[1]):
        if (other := teacher.backend.id_to_token(token)) != text and (token not in added or text in used):
            theirs = f"{other!r:.60}" if other else "unknown"
            return f"token {token:,} is {text!r:.60} to the model, and {theirs} to the teacher"
    return ""
