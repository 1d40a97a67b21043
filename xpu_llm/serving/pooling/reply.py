"""Works through a batch while its client waits, and stops when the client leaves."""

from collections.abc import Callable

from starlette.types import Receive, Scope, Send

from xpu_llm.checkpoint.float_tensors import Floats
from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.generation import Oversight
from xpu_llm.frontend.pooling.batch import Batch, Watcher
from xpu_llm.serving.http.identity import note_outcome
from xpu_llm.serving.renderer import Json
from xpu_llm.serving.reply import JsonReply, Reply, until_the_client_leaves
from xpu_llm.serving.reply_budget import Account

Render = Callable[[Floats, int], Json]  # from the results and the count of tokens


class PooledReply(Reply):
    def __init__(self, batch: Batch, held_bytes: int, watcher: Watcher, render: Render) -> None:
        self._batch, self.held_bytes, self._watcher, self._render = batch, held_bytes, watcher, render
        batch.read_some()  # all of a small one, which then never waits behind slow work

    async def send(
        self, scope: Scope, receive: Receive, send: Send, account: Account, oversight: Oversight
    ) -> None:
        batch = self._batch

        async def work() -> Floats:
            while not batch.is_read:  # other requests get the thread in between
                await oversight.run_slowly(batch.read_some)
            return await batch.run(self._watcher, refuses_if_full=True)

        try:
            results = await until_the_client_leaves(work(), receive)
        except ApiError as error:
            if error.status >= 500:
                note_outcome(scope, f"Failed: {error}", failed=True)
            raise
        await JsonReply(self._render(results, batch.prompt_tokens)).send(
            scope, receive, send, account, oversight
        )
        note_outcome(scope, f"{batch.count} inputs, with {batch.prompt_tokens} tokens.")
