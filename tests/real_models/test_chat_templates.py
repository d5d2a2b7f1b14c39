"""Every template that llama.cpp keeps, most of them of families that kvrelay doesn't serve."""

from hypothesis import given, settings

from kvrelay_core.errors import InvalidRequestError
from support import llama_cpp
from support.chats import dialect_of
from support.histories import missing_from, untidy_chats


def test_every_text_reaches_the_prompt_or_the_chat_is_refused_by_name(tiny, tmp_path_factory):
    dialects = {
        name: dialect_of(tiny, tmp_path_factory.mktemp("published"), source)
        for name, source in llama_cpp.chat_templates().items()
    }

    @settings(max_examples=150)
    @given(untidy_chats())
    def check(chat):
        for name, dialect in dialects.items():
            try:
                prompt, _ = dialect.render(chat)
            except InvalidRequestError as error:
                assert str(error).startswith(("messages", "tools")), name  # noqa: PT017
            else:
                assert missing_from(prompt, chat) == [], name

    check()
