"""What a step costs on this machine just now, as measured while generating."""

from collections import deque
from collections.abc import Iterable
from statistics import median

# About as many rows as take the time of one read of the weights.
ROWS_PER_READ = 8
# How old, in steps, a measurement may get.
_LIFETIME = 64
# Estimates can be wrong, so the time that speculation has saved or lost is also counted, in steps.
# It stops while in debt. Each step adds an allowance, which is all it can lose in the long run.
_ALLOWANCE, _FIRST_CREDIT, _MOST_CREDIT, _MOST_DEBT = 0.01, 3.0, 6.0, 16.0


class Costs:
    """For steps of one number of requests. Medians and minima ignore a machine's hiccups."""

    def __init__(self, requests: int, draft_size: float) -> None:
        """`draft_size` is that of the draft model's weights, as a share of the target's."""
        self._requests, self._draft_size = requests, draft_size
        self._plain: deque[float] = deque(maxlen=3)
        # Pairs of drafted rows and seconds.
        self._drafted: deque[tuple[int, float]] = deque(maxlen=9)
        self._draft_steps: deque[float] = deque(maxlen=5)
        self._since_plain = self._since_drafted = self._steps = 0
        self._tokens = self._seconds = 0.0
        self._least_chance, self._credit = 1.0, _FIRST_CREDIT
        # As the credit, but with every loss in full.
        self._balance = _FIRST_CREDIT
        # Tokens a second lately, and the time of a step of the draft model.
        self.rate = self.draft_seconds = 0.0

    @property
    def least_chance(self) -> float:
        """What a drafted row has to beat. None can while a plain step is due to be timed."""
        # The first steps are often slow, so their times are soon replaced.
        is_fresh = self._since_plain < min(_LIFETIME, 4 + self._steps // 2)
        return self._least_chance if is_fresh and self._credit > 0 else 1.0

    @property
    def may_invest(self) -> bool:
        """Whether speculation has made up for all that it has cost so far."""
        return self._balance > 0

    def record(self, drafted: int, tokens: int, seconds: float, draft_seconds: float) -> None:
        """A step had this many drafted rows and gave this many tokens."""
        credit, balance = self._credit + _ALLOWANCE, self._balance + _ALLOWANCE
        if (drafted or draft_seconds) and self._plain:
            plain, steps = min(self._plain), tokens / self._requests
            balance += steps - (seconds + draft_seconds) / plain
            # What goes beyond these is a hiccup, or the draft's run of a prompt: no reason to stop.
            credit += steps - min(seconds / plain, 1 + drafted / self._requests)
            credit -= min(draft_seconds, (1 + drafted) * self.draft_seconds) / plain
        self._credit = min(credit, _MOST_CREDIT)
        self._balance = min(max(balance, -_MOST_DEBT), _MOST_CREDIT)
        if drafted:
            self._drafted.append((drafted, seconds))
            self._since_plain, self._since_drafted = self._since_plain + 1, 0
        else:
            self._plain.append(seconds)
            self._since_plain, self._since_drafted = 0, self._since_drafted + 1
            # Forgetting what rows cost leads to trying again, which must first have been earned.
            if self._drafted and self._since_drafted % (_LIFETIME // 4) == 0 and self.may_invest:
                self._drafted.popleft()
        self._tokens = 0.95 * self._tokens + tokens
        self._seconds = 0.95 * self._seconds + seconds + draft_seconds
        self._steps += 1
        is_news = self._steps < 16 or (drafted > 0 and len(self._drafted) <= 3)
        if len(self._plain) > 1 and (is_news or self._steps % 8 == 0):
            self._estimate()

    def record_draft(self, seconds: float) -> None:
        self._draft_steps.append(seconds)

    def _estimate(self) -> None:
        plain = min(self._plain)
        rows = ((seconds - plain) / drafted for drafted, seconds in self._drafted)
        row_seconds = _typical(rows, plain / (self._requests + ROWS_PER_READ))
        self.draft_seconds = _typical(self._draft_steps, plain * self._draft_size)
        self.rate = max(self._tokens / self._seconds, self._requests / plain)
        self._least_chance = self.rate * max(row_seconds, 0.02 * plain)


def _typical(samples: Iterable[float], expected: float) -> float:
    """It takes two samples to overrule what is expected."""
    values = list(samples)
    return median(values + [expected] * (3 - len(values)))
