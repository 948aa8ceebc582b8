import threading

from tokenloom.batch.background import Queue


def test_cancelling_stops_only_the_jobs_that_have_not_begun():
    queue, begun, go, done = Queue(1), threading.Event(), threading.Event(), []
    running = queue.submit(lambda: (begun.set(), go.wait(30)))
    waiting = queue.submit(done.append, "cancelled")
    assert begun.wait(30)
    assert (running.cancel(), waiting.cancel()) == (False, True)
    go.set()
    queue.submit(done.append, "later").result(30)
    assert done == ["later"]
