"""Columns to conversations: lists of messages, as `apply_chat_template` takes them."""

import contextlib
import json
from typing import Any, NamedTuple

import numpy as np

from towerfeed.datasets.text.token_cache import each_row, under
from towerfeed.inputs.columns.schema import Batch, Column, Role, Schema, describe

Message = dict[str, Any]

MAX_MESSAGES = 2**12
TOOLS = "tools"
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_SHAREGPT = {"human": "user", "gpt": "assistant", "observation": "tool"}
_SHAREGPT |= {"function_call": "assistant", "chatgpt": "assistant"}
_SINGLE = (
    "one message, not a conversation. Read the prompt's column and it as JSON text, and join them: "
    "from_json(paths, keys=[prompt, {0!r}]).map(lambda row: {{{0!r}: "
    "json.dumps(json.loads(row[prompt]) + [json.loads(row[{0!r}])])}})."
)


def message_columns(schema: Schema, key: str) -> Schema:
    """`key` if it is JSON text, else the columns of its messages' fields."""
    if key in schema and schema[key].is_text and not schema[key].shape:
        return {key: schema[key]}
    own = under(schema, key)
    for role, content in (("role", "content"), ("from", "value")):
        if f"{key}/{role}" in own and any(name.split("/")[-1] == content for name in own):
            if not own[f"{key}/{role}"].shape:
                raise ValueError(f"{key!r} holds {_SINGLE.format(key)}")
            break
    else:
        own = {}
    if nested := [name for name in own if "/" in name[len(key) + 1 :] or not own[name].shape]:
        raise ValueError(
            f"The messages in {key!r} have nested fields, such as {nested[0]!r}. Read them as "
            f"JSON text: from_json(paths, keys=[{key!r}]), or a map that gives json.dumps of them."
        )
    if not own:
        raise ValueError(
            f"tokenize_chat needs {key}/role and {key}/content, {key}/from and {key}/value, or "
            f"{key} as JSON text, and the source has {describe(schema)}. Name the conversations "
            "with `key`, or make such a column with map."
        )
    return own


def tool_columns(schema: Schema) -> Schema:
    """The column of each row's tools, if there are any."""
    own = under(schema, TOOLS)
    if not own or (TOOLS in own and own[TOOLS].dtype.kind == "f"):  # the type of nulls alone
        return {}
    if TOOLS not in own or own[TOOLS].shape or not own[TOOLS].is_text:
        raise ValueError(
            f"tokenize_chat takes {TOOLS!r} as JSON text, and the source has {describe(own)}. "
            "Make it so in a map with json.dumps, or leave it out with select."
        )
    return {TOOLS: own[TOOLS]}


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None


def conversations(batch: Batch, key: str, read: Schema) -> list[Chat]:
    """Raises Misfit."""
    columns = {name: column for name, column in read.items() if name != TOOLS}

    def chat(row: int) -> Chat:
        return Chat(parsed(row), _tools(batch[TOOLS][row]) if TOOLS in read else None)

    def parsed(row: int) -> list[Message]:
        if key in columns:
            return _checked(_loaded(batch[key][row]), key)
        fields = {n[len(key) + 1 :]: _values(batch[n][row], c) for n, c in columns.items()}
        if len(set(map(len, fields.values()))) > 1:
            raise ValueError(f"finds lists of unequal lengths in {', '.join(columns)}.")
        turns = zip(*fields.values(), strict=True)
        return _checked([dict(zip(fields, turn, strict=True)) for turn in turns], key)

    return each_row(chat, range(len(batch[next(iter(columns))])))


def _tools(text: bytes) -> list[Any] | None:
    tools: Any = text.decode()
    with contextlib.suppress(json.JSONDecodeError, RecursionError):
        while isinstance(tools, str):  # Some files hold the list's JSON as a string.
            tools = json.loads(tools)
    if tools and not (isinstance(tools, list) and all(isinstance(each, dict) for each in tools)):
        raise ValueError(
            f"finds no list of objects in {TOOLS!r}. Mend it in a map, or leave it out with select."
        )
    return tools or None


def _values(values: np.ndarray, column: Column) -> list[Any]:
    if not column.is_text:  # NaN stands for a key that the message lacks.
        return [None if value != value else value for value in values.tolist()]
    if column.role is Role.JSON:
        return [_loaded(value) for value in values.tolist()]
    return np.frompyfunc(bytes.decode, 1, 1)(values.astype(object)).tolist()


def _loaded(text: bytes) -> Any:
    try:
        return json.loads(text.decode())
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(
            f"finds {text[:40]!r}, which is not JSON ({error}). Plain text needs tokenize."
        ) from None


def _checked(messages: Any, key: str) -> list[Message]:
    if isinstance(messages, dict) and messages.keys() & {"role", "from"}:
        raise ValueError(f"finds in {key!r} {_SINGLE.format(key)}")
    if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
        raise ValueError(f"finds no list of messages in {key!r}. Filter such rows out.")
    if not 0 < len(messages) <= MAX_MESSAGES:
        raise ValueError(
            f"finds {len(messages)} messages in {key!r}, and takes 1 to {MAX_MESSAGES}. Filter "
            "such rows out."
        )
    return list(map(_message, messages))


def _message(given: Message) -> Message:
    message = {name: value for name, value in given.items() if value is not None}
    if "role" not in message and "from" in message:
        speaker = str(message.pop("from"))
        message["role"] = _SHAREGPT.get(speaker, speaker)
        if "value" in message:
            message["content"] = message.pop("value")
    if message.get("role") not in _ROLES:
        raise ValueError(
            f"finds the role {message.get('role')!r}, and cannot tell whether that is the "
            f"assistant. In a map, rename it to one of {', '.join(_ROLES)}."
        )
    return message
