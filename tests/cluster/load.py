"""A pod that keeps calling, and the outcomes of its calls."""

import contextlib
import time

from harness import wait_for

from .workloads import Outcome, deployment


def eventually(condition, what):
    """Each look runs kubectl, so it looks seldom."""
    return wait_for(lambda: condition() or time.sleep(1.5), what, seconds=300)


class Load:
    def __init__(self, namespace, name, *urls):
        """Returns once the latest call to each URL has succeeded."""
        self.namespace = namespace
        namespace.start(deployment(name, ["load", *urls]))
        [self.pod] = namespace.pod_names(name)
        served = dict.fromkeys(urls, 200)
        eventually(lambda: {outcome.url: outcome.status for outcome in self.outcomes()} == served, "the first calls")

    def outcomes(self):
        return [Outcome(line) for line in self.namespace.kubectl("logs", self.pod, "--container=agent").splitlines()]

    def next(self, count):
        """The outcomes of at least so many calls that end from now on."""
        start = len(self.outcomes())
        return eventually(lambda: len(new := self.outcomes()[start:]) >= count and new, f"{count} calls")

    def next_pods(self):
        """The pods that answer the next calls, which are enough to reach each of a few."""
        return {outcome.seen("pod") for outcome in self.next(20)}

    def wait_for_pods(self, pods):
        eventually(lambda: self.next_pods() == set(pods), f"calls to go to just {pods}")

    @contextlib.contextmanager
    def unbroken(self):
        """No call may fail during the block, or among the first after it."""
        start = len(self.outcomes())
        yield
        self.next(10)
        outcomes = self.outcomes()[start:]
        failed = [outcome for outcome in outcomes if outcome.status != 200]
        print(f"{len(failed)} of {len(outcomes)} calls failed")
        assert not failed, failed
