"""One budget for what replies hold until their clients have read them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from starlette.types import Scope

from xpu_llm.base.run import Limits
from xpu_llm.base.sizes import format_bytes
from xpu_llm.frontend.errors import ApiError
from xpu_llm.memory.reserves import replies_bytes
from xpu_llm.serving.http.connections import Connection, connection_of

_OWN_BYTES = 6 << 10  # within a request's place in the queue, so a small one never depends on others
_HEADER_COPIES = 3
_UNREAD_SECONDS = 1


class Account:
    """One reply's part."""

    def __init__(self, budget: "ReplyBudget", connection: Connection, fixed: int, known: int) -> None:
        self.connection = connection
        self.charge = 0
        self.unsent_bytes = 0
        self.fail: Callable[[ApiError], None] | None = None  # while an error can still take its place
        self._budget, self._fixed_bytes, self._known_bytes = budget, fixed, known
        self._writing_bytes = 0

    @property
    def wanted(self) -> int:
        held = self._fixed_bytes + max(self._known_bytes, self.unsent_bytes) + self._writing_bytes
        return max(0, held - _OWN_BYTES)

    def add_unsent(self, size: int) -> None:
        self.unsent_bytes += size
        self._budget.settle(self)

    def set_writing(self, size: int) -> None:
        self._writing_bytes = size
        self._budget.settle(self)

    def forget_known(self) -> None:
        self._known_bytes = 0


class ReplyBudget:
    def __init__(self, limits: Limits, more_bytes: int = 0) -> None:
        self._capacity = replies_bytes(limits) + more_bytes
        self._used = 0
        self._accounts: set[Account] = set()

    @contextmanager
    def account(self, scope: Scope, fixed_bytes: int, known_bytes: int) -> Iterator[Account]:
        """`known_bytes` will be unsent at once. Raises ApiError if there is no room for the reply."""
        headers = _HEADER_COPIES * sum(len(name) + len(value) for name, value in scope["headers"])
        account = Account(self, connection_of(scope), fixed_bytes + headers, known_bytes)
        if account.wanted > self._capacity:
            raise self._too_large(f"The reply would take {format_bytes(account.wanted)}")
        while self._used + account.wanted > self._capacity and account.wanted:
            if (unread := self._largest_unread()) is None:
                message = "Other large replies fill the memory that there is for them. Try again later."
                raise ApiError(message, status=429, code="queue_full")
            self._end_unread(unread)
        self._accounts.add(account)
        try:
            self.settle(account)
            yield account
        finally:
            self._close(account)

    def settle(self, account: Account) -> None:
        """After a change. If the budget is passed, unread replies end, or else the largest."""
        if account not in self._accounts or (wanted := account.wanted) == account.charge:
            return
        growth, account.charge = wanted - account.charge, wanted
        self._used += growth
        while growth > 0 and self._used > self._capacity:
            if (unread := self._largest_unread()) is not None:
                self._end_unread(unread)
            elif growing := [one for one in self._accounts if one.fail and one.charge and one.unsent_bytes]:
                largest = max(growing, key=lambda one: one.unsent_bytes)
                self._fail(largest, self._too_large(f"The reply reached {format_bytes(largest.charge)}", 503))
            else:
                break

    def _largest_unread(self) -> Account | None:
        unread = (a for a in self._accounts if a.charge and a.connection.unread_seconds >= _UNREAD_SECONDS)
        return max(unread, key=lambda account: account.charge, default=None)

    def _end_unread(self, account: Account) -> None:
        if account.fail:
            message = "The reply was not read for so long that the server has no memory left to hold it."
            self._fail(account, ApiError(message, status=503))
        else:
            account.connection.transport.abort()
            self._close(account)

    def _fail(self, account: Account, error: ApiError) -> None:
        assert account.fail is not None
        fail, account.fail = account.fail, None
        account.forget_known()
        fail(error)
        self.settle(account)

    def _close(self, account: Account) -> None:
        if account in self._accounts:
            self._accounts.remove(account)
            self._used -= account.charge
            account.fail = None

    def _too_large(self, opening: str, status: int = 400) -> ApiError:
        message = (
            f"{opening}, and this server holds {format_bytes(self._capacity)} of unsent replies in all. "
            "Stream it and read it as it comes, or ask for fewer prompts, choices or logprobs at once."
        )
        return ApiError(message, status=status, code="reply_too_large")
