"""Put the tokens of a conversation's images where its chat template has left their placeholders."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, takewhile

from orchestrator.data.chat.dialect import PROBE_USER
from orchestrator.data.chat.renderer import Rendered
from orchestrator.data.images.loading import LoadedImage, load_image
from orchestrator.data.rows.images import ImageRef
from orchestrator.data.rows.turns import IMAGE_MARK, Conversation
from orchestrator.data.tokenizing.tokenizer import ModelTokenizer
from orchestrator.messages.errors import InputError
from orchestrator.models.images import ImageLayout, Size, layout_of
from orchestrator.runs.records.training_inputs import ImageProcessor


class ImageTokens:
    """Loads images for one model. With `header_only` they are not decoded, which is enough to count their tokens."""

    def __init__(self, tokenizer: ModelTokenizer, *, header_only: bool = False) -> None:
        self._tokenizer, self._header_only = tokenizer, header_only
        # The sides of a pair have the same images, and so do neighbouring rows that ask about one image.
        self._recent: dict[ImageRef, LoadedImage] = {}

    @property
    def processor(self) -> ImageProcessor:
        assert isinstance(self._tokenizer.image_processor, ImageProcessor)
        return self._tokenizer.image_processor

    @property
    def has_loaded(self) -> bool:
        """Whether any row so far has had an image."""
        return bool(self._recent)

    @cached_property
    def layout(self) -> ImageLayout:
        return layout_of(self.processor)

    def load(self, where: str, conversation: Conversation) -> list[LoadedImage]:
        """Returns the conversation's images in order. Raises InputError if one is unfit, or the model takes none."""
        if not (images := conversation.images):
            return []
        if isinstance(why_not := self._tokenizer.image_processor, str):
            raise InputError(f"{where}: this row has an image, but {why_not}. {images[0].settings.how_to_ignore}")
        self._recent = {
            image: self._recent.get(image) or load_image(image, where, self.layout, header_only=self._header_only)
            for image in dict.fromkeys(images)
        }
        return [self._recent[image] for image in images]

    def expand(
        self, where: str, conversation: Conversation, rendered: Rendered, images: Sequence[LoadedImage]
    ) -> Rendered:
        """Returns the examples with each image's text in place of its placeholder, and nothing after their answers."""
        owner, tokens = self._tokenizer.template_owner, self._tokenizer.special_tokens
        try:
            placeholder = self.layout.placeholder(tokens)
            texts = [self.layout.text(image.size, tokens) for image in images]
        except KeyError as error:
            raise InputError(f"The tokenizer of {self._tokenizer.name} names no {error.args[0]} for images.") from None
        if str(self._tokenizer.backend.id_to_token(self.processor.image_token)) not in texts[0]:
            raise InputError(f"The tokenizer of {self._tokenizer.name} lacks the model's token for images.")
        if any(placeholder in turn.text + turn.reasoning for turn in conversation.turns):
            raise InputError(f"{where}: the text has {placeholder}, which the model takes for an image. Remove it.")
        # Each example ends at an answer, and must show every image before that answer.
        totals = accumulate(len(turn.images) for turn in conversation.turns)
        before_answers = [total for turn, total in zip(conversation.turns, totals, strict=True) if turn.trained]
        examples, answers = [], 0
        for example in rendered.examples:
            if len(example) % 2 and placeholder in example[-1]:
                example = example[:-1]
            answers += len(example) // 2
            if sum(text.count(placeholder) for text in example) != before_answers[answers - 1]:
                raise InputError(
                    f"{where}: the chat template of {owner} does not write {placeholder} for each of the images. "
                    "Put them in the user's messages, or name another template with data.chat_template."
                )
            unused = iter(texts)
            parts = (text.split(placeholder) for text in example)
            examples.append([first + "".join(next(unused) + text for text in rest) for first, *rest in parts])
        return rendered._replace(examples=examples)

    def shown_in(self, where: str, ids: Sequence[int], images: Sequence[LoadedImage]) -> tuple[LoadedImage, ...]:
        """Returns the images that an example has the tokens of, which are the first of its conversation's."""
        count = ids.count(self.processor.image_token)
        totals = accumulate(self.layout.cost(image.size).features for image in images)
        within = list(takewhile(lambda total: total <= count, totals))
        if count != max(within, default=0):
            raise InputError(
                f"{where}: the model takes {count:,} of this row's tokens for images, and its images do not fill that "
                "many. Remove such tokens from the text, and use the model's own tokenizer."
            )
        return tuple(images[: len(within)])

    def marker_ids(self) -> list[int]:
        """Returns the tokens that fill an image's place, and those that the processor and template put around it."""
        tokenizer, renderer = self._tokenizer, self._tokenizer.renderer(tools=False)
        question = PROBE_USER._replace(text=IMAGE_MARK + PROBE_USER.text, images=(None,))
        texts = [
            self.layout.text(Size(10_000, 10_000), tokenizer.special_tokens),
            renderer.dialect.try_render(question),
        ]
        markers = set(tokenizer.markers.findall("".join(texts)))
        markers -= set(tokenizer.markers.findall(renderer.dialect.try_render(PROBE_USER)))
        return list(map(tokenizer.backend.token_to_id, markers))
