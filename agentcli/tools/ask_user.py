"""The built-in `ask_user` tool. It has no body: the run puts its question, and the user's reply is its result."""

from agentcli.core.messages import Json, ToolCall, as_text
from agentcli.core.questions import ASK_USER, Answer, Question
from agentcli.tools.schema import object_schema
from agentcli.tools.setup import ToolSetup
from agentcli.tools.tool import Tool

_DESCRIPTION = (
    "Ask the user, and wait for the answer, which may take hours. Only for a costly guess or a dead end. "
    "Use it instead of ending your turn with a question."
)
_PARAMETERS: Json = {
    "question": {"type": "string", "minLength": 1, "description": "With all that is needed to answer it."},
    "options": {"type": "array", "items": {"type": "string"}, "description": "Answers to choose from."},
}
_NO_ANSWER = "The user declined to answer"


def ask_user_tool(setup: ToolSetup) -> Tool:
    policy = setup.policy(description=_DESCRIPTION)
    return Tool(
        name=ASK_USER,
        description=policy.description,
        parameters=object_schema(_PARAMETERS) | {"required": ["question"]},
        policy=policy,
        asks_user=True,
    )


def question_of(call: ToolCall) -> Question:
    return Question(kind="input", id=call.id, tool_name=ASK_USER, args=call.args, data=call.args["question"])


def reply_text(question: Question, answer: Answer) -> str:
    """Returns what the model is told. The number of an option stands for that option."""
    if not answer.approved or answer.data is None or answer.data is False:
        return f"{_NO_ANSWER}: {answer.reason}" if answer.reason else f"{_NO_ANSWER}."
    text = as_text(answer.data)
    return {str(number): option for number, option in enumerate(question.options, 1)}.get(text.strip(), text)
