"""Lossless speculation: which guesses are worth checking, by measured odds and measured costs.

A guess is only ever compared with the model's own sample, so nothing here can change a token.
A drafted row is worth its time if its chance of acceptance exceeds the tokens that the same time
would yield anyway. The same goes for a step of the draft model.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from tilework.llm.costs import ROWS_PER_READ, Costs
from tilework.llm.drafting import Drafter
from tilework.llm.lookup import LONGEST_RUN, Lookup, Match
from tilework.llm.pages import Lease
from tilework.llm.request import Request
from tilework.llm.runner import Chunk, Runner

_MOST_DRAFTED = 7
# The share of the time that may go to finding out whether an idle draft model has become useful.
_TRIAL_SHARE = 0.01
# For the draft to run more tokens than this before it can guess is an investment.
_SHORT_BACKLOG = 4 * ROWS_PER_READ
# Longer matches are all as good.
_LONGEST_MATCH = 12


@dataclass(slots=True)
class _Odds:
    """How often guesses of one kind have been right lately."""

    chance: float
    weight: int = 4

    def record(self, is_right: bool) -> None:
        self.weight = min(self.weight + 1, 32)
        self.chance += (is_right - self.chance) / self.weight


@dataclass(eq=False, slots=True)
class _Chain:
    """One request's guesses in one step."""

    lease: Lease
    match: Match | None
    # The request's length before the step, and the most tokens that it may draft.
    length: int
    room: int
    # That all its drafted tokens are right.
    chance: float = 1.0
    # For each position, every guess at it. Those that were not drafted still teach, for free.
    guesses: list[list[tuple[int, _Odds]]] = field(default_factory=list)


class Speculator:
    """Guesses from the request's own text, and asks the draft model where that is unsure."""

    def __init__(self, runner: Runner, draft: Runner | None = None) -> None:
        self._pages = runner.pages
        self.drafter = None if draft is None else Drafter(draft, runner.vocabulary)
        self._draft_size = (draft or runner).weight_bytes / runner.weight_bytes
        # By the length of the match.
        self._lookup_odds = [_Odds(n / (n + 4)) for n in range(_LONGEST_MATCH + 1)]
        # By whether the lookup agrees, and by the draft's own probability in fifths.
        self._draft_odds = [
            [_Odds(low + (0.95 - low) * fifth / 4) for fifth in range(5)] for low in (0.3, 0.6)
        ]
        self._any_draft = _Odds(0.7)
        # The length of recent completions, over which the draft's run of the prompt must pay off.
        self._usual_tokens = 128.0
        self._costs: dict[int, Costs] = {}
        self._chains: list[_Chain] = []
        self._draft_seconds = self._trial_seconds = 0.0

    def propose(self, chunks: list[Chunk]) -> list[Chunk]:
        """The chunks, with drafted tokens added. A step with a prompt has no time to spare."""
        self._chains, self._draft_seconds = [], 0.0
        for lease, start, _, _ in chunks:
            if not lease.request.prompt_tokens <= start == len(lease.request.tokens) - 1:
                return chunks
        if len(chunks) not in self._costs:
            self._costs[len(chunks)] = Costs(len(chunks), self._draft_size)
        costs, drafter = self._costs[len(chunks)], self.drafter
        if drafter is not None:
            drafter.begin(self._pages.leases)
        chains = self._chains = [_start(chunk.lease) for chunk in chunks]
        while chains:
            guesses = {} if drafter is None else self._ask(drafter, chains, costs)
            chains = [each for each in chains if self._extend(each, guesses, costs.least_chance)]
        return [
            Chunk(lease, start, end + len(lease.request.drafted), 1 + len(lease.request.drafted))
            for lease, start, end, _ in chunks
        ]

    def learn(self, seconds: float) -> None:
        """Take note of how the proposed step went, and that it took this long in all."""
        self._trial_seconds += _TRIAL_SHARE * seconds
        if not self._chains:
            return
        drafted = tokens = 0
        for chain in self._chains:
            request = chain.lease.request
            added = request.tokens[chain.length :]
            drafted, tokens = drafted + len(request.drafted), tokens + len(added)
            for guesses, token in zip(chain.guesses, added, strict=False):
                for guess, odds in guesses:
                    odds.record(guess == token)
            length = len(request.tokens) - request.prompt_tokens
            if request.tokens[-1] in request.end_tokens or length > self._usual_tokens:
                self._usual_tokens += (length - self._usual_tokens) / 4
        costs = self._costs[len(self._chains)]
        costs.record(drafted, tokens, seconds - self._draft_seconds, self._draft_seconds)
        if self.drafter is not None:
            self.drafter.settle()

    def _extend(self, chain: _Chain, asked: dict[Request, tuple[int, float]], least: float) -> bool:
        """Draft the chain's next token, if that is worth a row."""
        request, match, guesses = chain.lease.request, chain.match, []
        if match is not None:
            guesses.append((request.tokens[match.source], self._odds_of(match)))
        if request in asked:
            token, probability = asked[request]
            kinds = self._draft_odds[bool(guesses) and guesses[0][0] == token]
            guesses += (token, self._any_draft), (token, kinds[min(int(5 * probability), 4)])
        if not guesses:
            return False
        chain.guesses.append(guesses)
        token, odds = guesses[-1]
        chain.chance *= odds.chance
        count = len(request.drafted) + 1
        if chain.chance <= least or count > chain.room:
            return False
        if not self._pages.extend(chain.lease, chain.length + count):
            return False
        request.drafted.append(token)
        assert request.lookup is not None
        chain.match = request.lookup.follow(match, request.tokens[-LONGEST_RUN:] + request.drafted)
        return True

    def _odds_of(self, match: Match) -> _Odds:
        return self._lookup_odds[min(match.length, _LONGEST_MATCH)]

    def _ask(
        self, drafter: Drafter, chains: Sequence[_Chain], costs: Costs
    ) -> dict[Request, tuple[int, float]]:
        """The draft model's next guesses, if they promise more than its step costs."""
        if costs.least_chance >= 1:
            return {}
        price = costs.rate * costs.draft_seconds
        backlogs = {chain: drafter.backlog(chain.lease.request) for chain in chains}
        chains = [
            chain
            for chain in chains
            if len(chain.lease.request.drafted) < chain.room
            and (costs.may_invest or backlogs[chain] <= _SHORT_BACKLOG)
        ]
        gains = {
            chain: self._gain(chain, costs.least_chance, price / len(chains))
            - price * backlogs[chain] / ROWS_PER_READ / self._steps_left(chain)
            for chain in chains
        }
        asked = [chain for chain in chains if gains[chain] > 0]
        if is_trial := sum(gains[chain] for chain in asked) <= price:
            if not chains or chains[0].guesses:
                return {}
            # Unlike a gain, a trial is priced at the worst: a whole step for each token.
            if costs.draft_seconds * backlogs[chains[0]] > self._trial_seconds:
                return {}
            asked = chains[:1]

        start = time.perf_counter()
        guesses = drafter.guess([chain.lease.request for chain in asked])
        seconds = time.perf_counter() - start
        self._draft_seconds += seconds
        if is_trial:
            self._trial_seconds -= seconds
        if guesses and max(backlogs[chain] for chain in asked) <= ROWS_PER_READ:
            costs.record_draft(seconds)
        return guesses

    def _gain(self, chain: _Chain, least: float, price: float) -> float:
        """The tokens that the draft's guess promises beyond the lookup's, looking two ahead."""

        def worth(odds: float) -> float:
            chance = chain.chance * odds
            return max(chance - least, 0) + max(chance * self._any_draft.chance - least - price, 0)

        looked_up = 0.0 if chain.match is None else self._odds_of(chain.match).chance
        return worth(self._any_draft.chance) - worth(looked_up)

    def _steps_left(self, chain: _Chain) -> float:
        """A guess, at two tokens a step."""
        return min(chain.lease.request.longest - chain.length, self._usual_tokens) / 2


def _start(lease: Lease) -> _Chain:
    request = lease.request
    if request.lookup is None:
        request.lookup = Lookup(request.tokens)
    request.drafted, length = [], len(request.tokens)
    room = min(request.longest - length - 1, _MOST_DRAFTED)
    return _Chain(lease, request.lookup.update(), length, room)
