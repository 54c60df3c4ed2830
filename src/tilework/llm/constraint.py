"""Holding a reply to a grammar: llguidance says which tokens may come next."""

import functools
import re
from collections.abc import Mapping, Set
from itertools import takewhile
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tilework.errors import ArgumentError, UnsupportedError
from tilework.llm.grammar import Grammar, call_grammar, reply_grammar
from tilework.llm.overlap import common_length
from tilework.llm.schema_limits import check_size
from tilework.llm.tokenizer import Tokenizer
from tilework.llm.tools import CallFormat, Toolbox


class Constraint:
    """One request's place in its grammar. Each answer follows from the tokens alone."""

    def __init__(self, start: LLMatcher, end_tokens: Set[int]) -> None:
        self._start, self._end_tokens = start, end_tokens
        # A matcher, how many of the reply's tokens it has consumed, and the guesses after those.
        self._state: tuple[LLMatcher, int, list[int]] | None = None

    def mask(self, tokens: list[int], start: int, drafted: list[int]) -> bytes | None:
        """A bit for each token that may follow the reply and the drafted ones, if any may.

        The reply is `tokens` from `start` on. It only grows, so only its new tokens are read.
        """
        # Taken out while it changes, so that after Ctrl-C the next call starts afresh.
        state, self._state = self._state, None
        matcher, settled, guessed = state or (self._start.deep_copy(), 0, [])
        added = tokens[start + settled :]
        wanted = list(takewhile(lambda token: token not in self._end_tokens, added + drafted))
        count = common_length(guessed, wanted)
        if count < len(guessed):
            matcher.rollback(len(guessed) - count)
        count += matcher.try_consume_tokens(wanted[count:])
        mask = matcher.compute_bitmask() if count == len(added) + len(drafted) else None
        if matcher.is_error():
            raise UnsupportedError(
                f"The schema cannot be followed past {settled + count} tokens: "
                f"{_reason(matcher)}. Simplify it."
            )
        self._state = matcher, settled + min(count, len(added)), wanted[len(added) : count]
        return mask


class Constraints:
    """Compiles grammars for one model. Other threads run meanwhile."""

    def __init__(self, tokenizer: Tokenizer, end_tokens: Set[int]) -> None:
        if not end_tokens:
            raise UnsupportedError(
                "This model has no end token, so it could not end a constrained reply. "
                "Set eos_token_id in its generation_config.json."
            )
        try:
            vocabulary = LLTokenizer(tokenizer.description, eos_token=sorted(end_tokens))
        except ValueError as error:
            raise UnsupportedError(
                f"llguidance cannot use this model's tokenizer: {error}. "
                "Leave out the schema, and force no tool call."
            ) from error
        self._end_tokens = end_tokens
        self._compile = functools.lru_cache(16)(functools.partial(_compile, vocabulary))
        # A grammar names these by id: llguidance takes any added `<token>` for a special one.
        self._markers = {
            token.content: token.id
            for token in tokenizer.added_tokens
            if vocabulary.is_special_token(token.id)
            and (not token.special or token.id in tokenizer.call_markers)
        }

    def for_reply(self, schema: Mapping[str, Any]) -> Constraint:
        check_size("The schema", schema)
        return Constraint(self._compile(reply_grammar(schema)), self._end_tokens)

    def for_calls(
        self, toolbox: Toolbox, format: CallFormat, schema: Mapping[str, Any] | None
    ) -> Constraint:
        check_size("The schema", schema or {})
        for tool in toolbox.callable:
            if toolbox.is_forced or tool.strict:
                check_size(f"The schema of the tool {tool.name!r}", tool.parameters or {})
        grammar = call_grammar(toolbox, format, schema, self._markers)
        return Constraint(self._compile(grammar), self._end_tokens)


def _compile(vocabulary: LLTokenizer, grammar: Grammar) -> LLMatcher:
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(vocabulary, grammar.source, log_level=0, limits=limits)
    # The first mask shows whether anything matches at all.
    matcher.compute_bitmask()
    if matcher.is_error():
        line = re.match(r"at (\d+)", matcher.get_error())
        owners = grammar.owners[int(line[1]) - 1 :][:1] if line else ()
        raise ArgumentError(
            f"{owners[0] if owners else 'The schema'} is invalid or not supported: "
            f"{_reason(matcher)}. Correct or simplify it."
        )
    return matcher


def _reason(matcher: LLMatcher) -> str:
    """Its error, without the place in the grammar and the lines around it."""
    noise = r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n +\d+ \| .*|<non-verbose/>"
    text = re.sub(noise, "", matcher.get_error(), flags=re.DOTALL)
    return " ".join(text.replace("NoExtensionBias", "nothing can match it").split())[:300]
