"""The guest pool: tests share guests, since a boot takes far longer than most tests."""

from contextlib import ExitStack


class Pool:
    """The paused guests that no test is using, by name, each with the stack that ends it."""

    def __init__(self):
        self.idle = {}

    def close(self):
        while self.idle:
            _, (_, stack) = self.idle.popitem()
            stack.close()


class Lease:
    """The guests that one test has taken from a pool.

    A guest goes back only if the test passed and the guest still answers. Any other is ended, so
    the next test that asks for it gets a new one, and one failure does not cause more.
    """

    def __init__(self, pool):
        self._pool, self._taken, self._retired = pool, {}, []

    def get(self, name, boot, reset=None):
        """The guest of this name, from the context manager `boot()` if the pool has none.

        `reset(guest)` is called after a test that passed.
        """
        if name not in self._taken:
            if name in self._pool.idle:
                guest, stack = self._pool.idle.pop(name)
            else:
                stack = ExitStack()
                guest = stack.enter_context(boot())
            self._taken[name] = guest, stack, reset
            # A command resumes a paused guest.
            guest.run("true")
        return self._taken[name][0]

    def retire(self, guest):
        """End this guest after the test, which will leave it dead or changed for good."""
        self._retired.append(guest)

    def end(self, has_passed):
        # Every guest is dealt with, even if another's reset fails.
        with ExitStack() as each:
            for name in self._taken:
                each.callback(self._give_back, name, has_passed)

    def _give_back(self, name, has_passed):
        guest, stack, reset = self._taken[name]
        with stack:
            if has_passed and not any(guest is other for other in self._retired):
                if reset:
                    reset(guest)
                guest.run("true")
                guest.pause()
                self._pool.idle[name] = guest, stack.pop_all()
