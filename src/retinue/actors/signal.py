"""The one thing that actors wait on."""

from types import MethodType

from trio.lowlevel import (
    Abort,
    Task,
    current_task,
    enable_ki_protection,
    reschedule,
    wait_task_rescheduled,
)


class Signal(dict[Task, None]):
    """Like `trio.Event`, but reusable and smaller: it is just the tasks that wait for it.

    It remembers nothing, so check the condition first and wait in a loop.
    """

    __slots__ = ()

    @enable_ki_protection
    async def wait(self) -> None:
        task = current_task()
        self[task] = None
        await wait_task_rescheduled(MethodType(self._leave, task))

    @enable_ki_protection
    def notify(self) -> None:
        for task in self:
            reschedule(task)
        self.clear()

    def _leave(self, task: Task, _: object) -> Abort:
        del self[task]
        return Abort.SUCCEEDED
