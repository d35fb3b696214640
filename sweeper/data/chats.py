"""Lays chats out by the model's chat template, and finds the text that carries the loss.

With `assistant_only_loss`, TRL replaces a template that it knows by a training variant, which keeps the reasoning and
marks the answers with `{% generation %}`. The same is done here. Under any other template, the answers are found by
rendering the chat again with a marker in their place.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from sweeper.data.messages import PARTS, REASONING, Message, calls_in, is_answer, wrapped
from sweeper.data.rows import Chat
from sweeper.data.spellings import inline_tools, is_garbled, spellings
from sweeper.data.template import Span, Template, common_length
from sweeper.errors import BadInput, install_advice

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role }}:\n{{ message.content or '' }}"
    "{{ eos_token or '' if message.role == 'assistant' }}{{ '\n' }}{% endfor %}"
    "{{ 'assistant:\n' if add_generation_prompt }}"
)
USUAL_FIELDS = {"role", "content", "name", "weight", "tool_calls", "tool_call_id", PARTS, *REASONING}
TOOL_KEYS = ["name", "description", "parameters", "return", "strict"]  # in the order in which transformers writes them
MAX_NAMED_FIELDS = 20
MARKUP = re.compile(r"<[^<>\s]*>|\[/?[A-Z_]+\]|\n")  # templates split a turn at tags such as </think>, and trim it


@dataclass
class Rendered:
    """A row as text. The loss is on what follows `prompt` or, without one, on `answers`; never on `ignored`."""

    text: str
    answers: list[Span] = field(default_factory=list)
    prompt: str | None = None
    ignored: list[Span] = field(default_factory=list)


class ChatLayout:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._templates: dict[str, Template] = {}
        self._notes: Counter[str] = Counter()  # the number of rows that each is about, which replaces {rows}
        self._unread: set[str] = set()

    @property
    def notes(self) -> list[str]:
        notes = [note.format(rows=f"{count:,} row{'s' * (count > 1)}") for note, count in self._notes.items()]
        unread = ", ".join(f"`{repr(key[:60])[1:-1]}`" for key in sorted(self._unread)[:MAX_NAMED_FIELDS])
        return notes + [f"Fields of turns that are not used: {unread}."] * bool(unread)

    def render(self, row: Chat) -> Rendered:
        source = self._source_for(row)
        template = self._templates.setdefault(source, Template(source, self.tokenizer))
        if row.prompt_turns and source is PLAIN_TEMPLATE:
            asking = [message | {"weight": 0} for message in row.messages[: row.prompt_turns]]
            row = replace(row, messages=asking + row.messages[row.prompt_turns :], prompt_turns=0)
        read_by_trl = template.marks_answers or row.prompt_turns  # it passes tools on, printed or not
        if not read_by_trl and (inlined := inline_tools(row, template)) != row:
            row = inlined
            self._notes["The chat template has no place for tools, so in {rows} they were written out as JSON."] += 1
        fields = {key for message in row.messages for key in message} - USUAL_FIELDS
        self._unread |= {key for key in fields if not re.search(rf"[.'\"]{re.escape(key)}\b", source)}
        rendered = _with_answers(*self._first_accepted(row, template), template)
        self._notes.update(f"The chat template leaves out {what} in {{rows}}." for what in _left_out(row, rendered))
        odd = dict.fromkeys(_printed_oddities(row, rendered.text))
        self._notes.update(f"The chat template prints tools as typed, with {what} in {{rows}}." for what in odd)
        return rendered

    def _source_for(self, row: Chat) -> str:
        if not self.tokenizer.chat_template:
            self._notes["The tokenizer has no chat template, so messages were laid out by a plain one."] += 1
            return PLAIN_TEMPLATE
        training = None if row.prompt_turns else self._training_template
        try:
            return self.tokenizer.get_chat_template(training, row.tools or None)
        except ValueError as error:  # it has several, and none is the default
            raise BadInput(f"The model's chat template cannot be chosen: {error}") from None

    @cached_property
    def _training_template(self) -> str | None:
        try:
            from trl.chat_template_utils import get_training_chat_template

            return get_training_chat_template(self.tokenizer, require_prefix_preservation=False)
        except (ValueError, KeyError):  # TRL does not know this template
            return None
        except (ImportError, TypeError):  # TRL is missing, or too old
            advice = f"TRL may have a variant for training. {install_advice('trl')}"
            self._notes[f"Chats were laid out by the model's own template. {advice}"] += 1
            return None

    def _first_accepted(self, row: Chat, template: Template) -> tuple[Chat, str, list[Span]]:
        """Render the row as it is written or, if the template cannot print it so, in another spelling."""
        tried: list[tuple[Chat, str, list[Span]]] = []
        refusals = []
        for spelling in spellings(row):
            try:
                text, marked = template.render(spelling)
            except BadInput as refusal:
                refusals.append(refusal)
                continue
            tried.append((spelling, text, marked))
            if not is_garbled(spelling, text, template):
                if refusals or text != tried[0][1]:
                    self._notes["In {rows}, content or tool calls were converted to the chat template's form."] += 1
                return tried[-1]
        if not tried:
            raise refusals[0]
        return tried[0]


def _with_answers(row: Chat, text: str, marked: list[Span], template: Template) -> Rendered:
    def locate(wanted: Callable[[Message], bool]) -> list[Span]:
        found = (template.locate(row, text, index) for index, message in enumerate(row.messages) if wanted(message))
        return list(filter(None, found))

    if not (row.prompt_turns or template.marks_answers):
        return Rendered(text, locate(is_answer))
    ignored = locate(lambda message: message.get("weight") == 0)
    if not row.prompt_turns:
        return Rendered(text, [(a, b) for a, b in marked if not any(a < end and start < b for start, end in ignored)])
    prompt, _ = template.render(replace(row, messages=row.messages[: row.prompt_turns]), generating=True)
    return Rendered(text, [(common_length(prompt, text), len(text))], prompt, ignored)


def _left_out(row: Chat, rendered: Rendered) -> list[str]:
    """Name each kind of text that the row has and the template did not print, or did not put under the loss."""
    labelled = "".join(rendered.text[start:end] for start, end in rendered.answers)
    answers = list(filter(is_answer, row.messages[row.prompt_turns :]))
    expected = {
        "a part of the answer, such as its reasoning,": (labelled, [each["content"] for each in answers]),
        "the reasoning": (labelled, [each.get(key) for each in answers for key in REASONING]),
        "tool calls": (labelled, [call["name"] for call in calls_in(answers)]),
        "the definitions of tools": (rendered.text, [str(each.get("description", "")) for each in _functions(row)]),
    }
    for role in dict.fromkeys(each["role"] for each in row.messages if each["role"] != "assistant"):
        expected[f"{role} turns"] = rendered.text, [each["content"] for each in row.messages if each["role"] == role]
    return [what for what, (text, contents) in expected.items() if not all(_shows(text, each) for each in contents)]


def _printed_oddities(row: Chat, text: str) -> Iterator[str]:
    """Name what is unusual in the tools whose JSON the template printed as typed, since it changes their tokens."""
    for function in _functions(row):
        usual = [key for key in function if key in TOOL_KEYS]
        odd = ["unusual keys"] * (len(usual) < len(function))
        odd += [f"keys in the unusual order {', '.join(usual)}"] * (usual != sorted(usual, key=TOOL_KEYS.index))
        if odd and "".join(json.dumps(function, ensure_ascii=False).split()) in "".join(text.split()):
            yield from odd


def _functions(row: Chat) -> list[dict[str, Any]]:
    return [each for tool in row.tools if isinstance(each := wrapped(tool)["function"], dict)]


def _shows(text: str, content: str | None) -> bool:
    """Whether the first and the last line of some content are in the text, as they are or as a JSON string."""
    lines = [line.strip() for line in MARKUP.split(content or "") if line.strip()]
    return all(line in text or json.dumps(line, ensure_ascii=False)[1:-1] in text for line in lines[:1] + lines[-1:])
